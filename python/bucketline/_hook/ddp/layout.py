"""Which parameters lie where in DDP's buckets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from bucketline import _planning


@dataclass(frozen=True, eq=False)
class BucketLayout:
    """The parameters of one dense bucket, in the order they lie in its buffer.

    DDP reuses a bucket's index after a rebuild, so only `key` tells one bucket from another.
    """

    key: tuple[int, ...]  # the ids of the parameters
    parameters: tuple[torch.Tensor, ...]
    names: tuple[str, ...]

    def slices(self, buffer: torch.Tensor) -> Sequence[torch.Tensor]:
        """One flat piece of `buffer` for each parameter."""
        sizes = [each.numel() * (2 if each.is_complex() else 1) for each in self.parameters]
        return buffer.split_with_sizes(sizes)

    def views(self, buffer: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter's name, and its piece of `buffer` in its shape."""
        pieces = zip(self.names, self.parameters, self.slices(buffer), strict=True)
        for name, parameter, piece in pieces:
            yield name, shaped_like(parameter, piece)

    def describe(self) -> _planning.Bucket:
        parameters = tuple(
            _planning.Parameter(name, parameter.numel() * parameter.element_size())
            for name, parameter in zip(self.names, self.parameters, strict=True)
        )
        dtype = str(self.parameters[0].dtype).removeprefix("torch.")
        return _planning.Bucket(parameters, dtype)


def shaped_like(parameter: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    """A view of the parameter's flat piece of a bucket."""
    flat = torch.view_as_complex(piece.view(-1, 2)) if parameter.is_complex() else piece
    # DDP keeps the memory format of a parameter without gaps, and is contiguous otherwise.
    strides = torch.empty_like(parameter, device="meta").stride()
    if strides == parameter.stride():
        return flat.as_strided(parameter.shape, strides)
    return flat.view(parameter.shape)


# The dense buckets of one backward pass, in the order the hook gets them.
Layout = Sequence[BucketLayout]
