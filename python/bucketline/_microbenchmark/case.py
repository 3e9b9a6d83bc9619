"""One row of the benchmark: its buffers, and inputs whose result is exactly predictable."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch

from bucketline import _core

# Their vector has a share for each rank.
SHARDED = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")
_BITWISE = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
# A prime, so that a block delivered to the wrong place shows.
_PERIOD = 1021
# Each input is rounded and so is their sum, and the inputs' largest values add up to less than
# three times the sum's.
_ROUNDINGS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    collective: str
    count: int  # of the whole vector
    dtype: torch.dtype
    op: str | None
    root: int | None
    compression: str | None
    rank: int
    world_size: int

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def count_per_rank(self) -> int:
        """What nccl-tests calls the count."""
        return self.count // self.world_size if self.collective in SHARDED else self.count

    def neighbour(self, step: int) -> int:
        return (self.rank + step) % self.world_size

    @property
    def bus_factor(self) -> float:
        """Turns bytes over time into the rate on the busiest link, as nccl-tests does."""
        share = (self.world_size - 1) / self.world_size
        if self.collective == "all_reduce":
            return 2 * share
        return share if self.collective in SHARDED else 1.0


class Buffers:
    """`input` is `output` where the collective works in place."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._case = case
        self.input = self.output = whole = torch.empty(case.count, dtype=case.dtype, device=device)
        if case.collective in ("all_gather", "gather"):
            self.input = whole.new_empty(case.count_per_rank)
        elif case.collective in ("reduce_scatter", "scatter"):
            self.output = whole.new_empty(case.count_per_rank)
        elif case.collective in ("all_to_all", "sendrecv"):
            self.output = torch.empty_like(whole)
        self.fill()

    def fill(self) -> None:
        self.output.zero_()
        self.input.copy_(self._repeated(_pattern(self._case, self._case.rank), 0, len(self.input)))

    def count_wrong(self) -> int:
        case = self._case
        if case.collective in ("reduce", "gather") and case.rank != case.root:
            return 0
        is_given_a_share = case.collective in ("reduce_scatter", "scatter", "all_to_all")
        start = case.rank * case.count_per_rank if is_given_a_share else 0
        if case.op is not None:
            return self._differences(self.output, _reduced(case), start)
        senders: Sequence[int] = range(case.world_size)
        if case.collective in ("broadcast", "scatter"):
            senders = [case.root or 0]
        elif case.collective == "sendrecv":
            senders = [case.neighbour(-1)]
        parts = zip(senders, self.output.tensor_split(len(senders)), strict=True)
        return sum(self._differences(part, _pattern(case, rank), start) for rank, part in parts)

    def _repeated(self, pattern: torch.Tensor, start: int, length: int) -> torch.Tensor:
        period = pattern.roll(-(start % _PERIOD)).to(self.output)
        return period.repeat(length // _PERIOD + 1)[:length]

    def _differences(self, result: torch.Tensor, pattern: torch.Tensor, start: int) -> int:
        case = self._case
        wanted = self._repeated(pattern, start, len(result))
        if case.op != "avg" and case.compression is None:
            return int((result != wanted).sum())
        error = 2 * torch.finfo(case.dtype).eps
        if case.compression is not None:
            error += _ROUNDINGS * _core.CODECS[case.compression].rounding
        return len(result) - int(((result - wanted).abs() <= error * float(pattern.max())).sum())


def _pattern(case: Case, rank: int) -> torch.Tensor:
    place = torch.arange(_PERIOD) + rank
    # Only a few ranks add to each element, which keeps every result exact in every dtype.
    if case.op == "prod":
        return torch.where(place % case.world_size < 4, place % 2 + 1, 1).double()
    if case.op in ("sum", "avg"):
        return torch.where(place % case.world_size < 8, place % 7 + 1, 0).double()
    return (place * 37 % 101 + 1).double()


def _reduced(case: Case) -> torch.Tensor:
    inputs = torch.stack([_pattern(case, rank) for rank in range(case.world_size)])
    if case.op in _BITWISE:
        return functools.reduce(_BITWISE[case.op], inputs.long().unbind()).double()
    fold = {"avg": "mean", "min": "amin", "max": "amax"}.get(case.op or "", case.op or "sum")
    result: torch.Tensor = getattr(inputs, fold)(0)
    return result
