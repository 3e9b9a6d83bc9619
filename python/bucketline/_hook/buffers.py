"""Tensors as large as the gradients, which the hook keeps from step to step.

When DDP rebuilds its buckets, the values stay with their parameters and need no second copy. The
caller must not scale or read them while a collective uses them.
"""

from collections.abc import Mapping

import torch

from bucketline._hook.ddp.layout import BucketLayout, shaped_like


class _ByName:
    def __init__(self, values: Mapping[str, torch.Tensor] = {}) -> None:
        self.by_name = dict(values)  # shaped like their parameters

    def scale(self, factor: float) -> None:
        if factor != 1:
            for value in self.by_name.values():
                value.mul_(factor)


class Residuals(_ByName):
    """Rounding errors. Each parameter's have a tensor of their own, so they never have to move."""

    def __init__(self, values: Mapping[str, torch.Tensor] = {}) -> None:
        super().__init__(values)
        self._flat: dict[str, torch.Tensor] = {}

    def pieces(self, bucket: BucketLayout, buffer: torch.Tensor) -> list[torch.Tensor]:
        """One for each of the bucket's slices, zeros at first."""
        if any(name not in self._flat for name in bucket.names):
            for each in zip(bucket.names, bucket.parameters, bucket.slices(buffer), strict=True):
                self._add_if_missing(*each)
        return [self._flat[name] for name in bucket.names]

    def _add_if_missing(self, name: str, parameter: torch.Tensor, like: torch.Tensor) -> None:
        if name not in self._flat:
            self._flat[name] = torch.zeros_like(like)
            view = shaped_like(parameter, self._flat[name])
            self.by_name[name] = view.copy_(self.by_name[name]) if name in self.by_name else view


class BucketCopies(_ByName):
    def __init__(self, values: Mapping[str, torch.Tensor] = {}) -> None:
        super().__init__(values)
        self._copies: dict[BucketLayout, torch.Tensor] = {}

    def store(self, bucket: BucketLayout, buffer: torch.Tensor) -> torch.Tensor:
        """Returns the copy, and drops those of older buckets that share a parameter with it."""
        if bucket not in self._copies:
            names = set(bucket.names)
            for old in [each for each in self._copies if not names.isdisjoint(each.names)]:
                del self._copies[old]
                names.update(old.names)
            for name in names:
                self.by_name.pop(name, None)
            self._copies[bucket] = torch.empty_like(buffer)
            self.by_name.update(bucket.views(self._copies[bucket]))
        return self._copies[bucket].copy_(buffer)

    def read(self, bucket: BucketLayout, spare: torch.Tensor) -> torch.Tensor:
        """The bucket's values. If they were stored in other buckets, they are put in `spare`."""
        if bucket in self._copies:
            return self._copies[bucket]
        for name, view in bucket.views(spare):
            view.copy_(self.by_name[name])
        return spare
