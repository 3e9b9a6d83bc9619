"""Checks torch's lists of tensors, and turns what the core cannot read into what it can."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

_Item = TypeVar("_Item")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CORE_DTYPES = {
    *_INTEGERS.values(),
    *(torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def movable(value: Any) -> Any:
    """Copying needs no arithmetic, so float8 and its like travel as integers, unless scaled."""
    if type(value) is list:
        return [*map(movable, value)]
    if value is None or value.dtype in _CORE_DTYPES or value.is_quantized:
        return value
    return value.detach().view(_INTEGERS[value.element_size()])


def only(items: Sequence[_Item]) -> _Item:
    """Torch's lists date from when one process drove several GPUs."""
    if len(items) != 1:
        raise ValueError(f"expected a list of one item for this process; got {len(items)} items")
    return items[0]


def are_even_shares(
    tensors: Sequence[torch.Tensor], own: torch.Tensor, rank: int, size: int
) -> bool:
    """Checks that there is a tensor for each rank, and says whether all are equally large."""
    sizes = [tensor.numel() for tensor in tensors]
    if len(sizes) != size:
        raise ValueError(f"expected a tensor for each of {size} ranks; got {len(sizes)}")
    if sizes[rank] != own.numel():
        raise ValueError(
            f"this rank's tensor has {own.numel()} elements, but its place in the list "
            f"has {sizes[rank]}"
        )
    return sizes.count(sizes[0]) == size


def private_copies(tensors: Any) -> list[torch.Tensor]:
    """Of a tensor or a list. They overlap nothing."""
    listed = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return [each.detach().clone(memory_format=torch.contiguous_format) for each in listed]


def by_rank(gathered: torch.Tensor, size: int) -> list[torch.Tensor]:
    """What Gloo gives as the result of a gather into one tensor."""
    return list(torch.atleast_1d(gathered.detach()).tensor_split(size))
