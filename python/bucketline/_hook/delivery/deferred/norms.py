"""The 2-norms of a group's gradients, added up from the ranks' shares after the reduce-scatter.

All ranks must clip by the same bits, and a norm from shares differs in the last bits from a local
one. So a rank that has fetched a gradient early still answers with the shared norm, for as long as
the gradient's local norm is unchanged. That test runs on the device, so no host waits for it.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from bucketline import _streams
from bucketline._comm.context import Work

Tensors = list[torch.Tensor]


class OwnShare:
    """The pieces of a group's gradients whose averages this rank gets first."""

    def __init__(self, flat: Tensors, ranges: Iterable[tuple[int, int]]) -> None:
        starts = [0, *itertools.accumulate(map(torch.numel, flat))]
        self._pieces, owners = Tensors(), []
        for start, stop in ranges:
            for at in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
                self._pieces.append(flat[at][max(0, start - starts[at]) : stop - starts[at]])
                owners.append(at)
        self._owners = torch.tensor(owners, dtype=torch.int64).to(flat[0].device, non_blocking=True)

    def add_to(self, squares: torch.Tensor) -> None:
        """The squares are float64, so that they are finite unless a value is not."""
        if not self._pieces:
            return
        # On a CPU float64 would cost a copy, and looking at a narrower result first costs no wait.
        if _streams.is_gpu(squares.device) or not (norms := _norms(self._pieces)).isfinite().all():
            norms = _norms(self._pieces, torch.float64)
        squares.index_add_(0, self._owners, norms.double().square_())


class SharedNorms:
    """Those of one step. `arrived` always stands for the gradients at `positions`."""

    def __init__(self, squares: torch.Tensor, summing: Work, *, may_answer: bool) -> None:
        self._squares, self._summing, self.may_answer = squares, summing, may_answer
        self.known: set[int] = set()  # where the shared norm holds
        self._local: dict[int, torch.Tensor] = {}  # of gradients that came early

    def answer(self, positions: list[int], dtype: torch.dtype, arrived: Tensors | None) -> Tensors:
        """The sum overflows where torch's own would."""
        self._summing.wait()
        table = self._squares.to(torch.promote_types(dtype, torch.float32)).sqrt().to(dtype)
        rows = table.unbind() if len(positions) > 1 else table
        norms = [rows[at] for at in positions]
        if arrived is None:
            return norms
        local = _norms(arrived)
        return list(torch.stack(norms).where(self._are_same(positions, local), local.to(dtype)))

    def are_finite(self, positions: list[int]) -> torch.Tensor:
        return torch.cat(self._squares_at(positions)).isfinite().all()

    def scale(self, positions: list[int], factor: torch.Tensor | float) -> None:
        wide = factor.double() if isinstance(factor, torch.Tensor) else factor
        torch._foreach_mul_(self._squares_at(positions), wide * wide)

    def remember_local(self, received: Tensors) -> None:
        if self.known:
            norms = _norms([received[at] for at in self.known])
            self._local = dict(zip(self.known, norms, strict=True))

    def rescale_local(
        self, positions: list[int], arrived: Tensors, run: Callable[..., Any]
    ) -> None:
        """Scaling counts as no change. NaN marks a gradient that has changed before."""
        are_same = self._are_same(positions, _norms(arrived))
        run(arrived)
        self._local.update(zip(positions, _norms(arrived).where(are_same, torch.nan), strict=True))

    def _are_same(self, positions: list[int], local: torch.Tensor) -> torch.Tensor:
        return local == torch.stack([self._local[at] for at in positions])

    def _squares_at(self, positions: list[int]) -> Tensors:
        """Views, since a list of indices would have to be copied to the GPU."""
        self._summing.wait()
        if len(positions) == len(set(positions)) == len(self._squares):
            return [self._squares]
        return [self._squares.narrow(0, at, 1) for at in positions]


def _norms(tensors: Tensors, least: torch.dtype = torch.float32) -> torch.Tensor:
    dtype = torch.promote_types(tensors[0].dtype, least)
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
