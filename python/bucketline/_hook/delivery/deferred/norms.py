"""Finds each gradient's norm from the shares that the ranks hold after a reduce-scatter."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import torch


class OwnShare:
    """The pieces of a group's gradients of which this rank has the averages."""

    def __init__(
        self, gradients: Sequence[torch.Tensor], ranges: Iterable[tuple[int, int]]
    ) -> None:
        """The gradients are flat, and the ranges count the elements of them all."""
        starts = [0, *itertools.accumulate(map(torch.numel, gradients))]
        self._pieces: list[torch.Tensor] = []
        owners = []
        for start, stop in ranges:
            for at in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
                self._pieces.append(gradients[at][max(0, start - starts[at]) : stop - starts[at]])
                owners.append(at)
        self._owners = torch.tensor(owners, dtype=torch.int64, device=gradients[0].device)

    def add_squares(self, squares: torch.Tensor) -> None:
        """They are float64, so that they are finite unless a value is not."""
        if not self._pieces:
            return
        norms = None
        if squares.is_cpu:
            # There the wide type would cost a copy, and it costs no wait to look first.
            norms = self._norms(torch.promote_types(self._pieces[0].dtype, torch.float32))
        if norms is None or not norms.isfinite().all():
            norms = self._norms(torch.float64)
        squares.index_add_(0, self._owners, norms.double().square_())

    def _norms(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack(torch._foreach_norm(self._pieces, 2, dtype=dtype))
