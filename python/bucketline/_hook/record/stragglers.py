"""Finds the ranks that hold the others up, from the times that all ranks share."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bucketline._hook.record.phases import Breakdown

_LOG = logging.getLogger("bucketline")

_FEWEST_STEPS = 3
# The least delay, as a share of the step and in seconds. A busy scheduler explains shorter ones.
_NOTABLE, _GLARING = (0.1, 0.003), (0.25, 0.025)
# The steps for which a delay must last. A glaring one outside forward and backward counts at once.
_LASTING, _LASTING_IF_GLARING = 24, 14
# Even a majority of ranks counts as slow at this many times the fastest rank's time.
_FAR_SLOWER = 3
_PARTS = ("outside", "in")


class Straggler(NamedTuple):
    rank: int
    host: str
    part: str  # "outside" or "in" forward and backward
    seconds: float  # a step, in that part
    usual: float  # the same on the others

    def __str__(self) -> str:
        return (
            f"rank {self.rank} (on {self.host}) spends {self.seconds * 1e3:,.0f} ms a step "
            f"{self.part} forward and backward, where others spend {self.usual * 1e3:,.0f} ms"
        )


class _Range(NamedTuple):
    """The middle half of a rank's steps. Noise makes the ranks' ranges overlap."""

    low: float
    high: float

    @staticmethod
    def of(seconds: Sequence[float]) -> "_Range":
        ordered, skipped = sorted(seconds), len(seconds) // 4
        return _Range(ordered[skipped], ordered[-1 - skipped])

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2


class Stragglers:
    """All ranks observe the same figures, and so name the same ranks."""

    def __init__(self, rank: int, hostnames: Sequence[str]) -> None:
        self._rank, self._hostnames = rank, hostnames
        self._slow_for: dict[int, int] = {}  # steps, by rank
        self._warned_of: set[int] = set()
        self._times: dict[int, tuple[float, float]] = {}  # outside the passes and in them, by rank
        self.named: tuple[Straggler, ...] = ()
        # The median wait of each step's last rank, in the steps from number `since` on.
        self.least_wait, self.since = 0.0, -1

    def figures(self, steps: Mapping[int, Breakdown], numbers: range) -> list[float]:
        """To be combined by "max". `steps` are those of `numbers` that this rank has timed."""
        ranges = [-math.inf] * (4 * len(self._hostnames))
        if len(steps) >= _FEWEST_STEPS:
            outside, passes, _ = zip(*steps.values(), strict=True)
            ranges[4 * self._rank : 4 * self._rank + 4] = *_Range.of(outside), *_Range.of(passes)
        return ranges + [-steps[each].wait if each in steps else -math.inf for each in numbers]

    def observe(self, figures: Sequence[float], numbers: range, *, is_stale: bool) -> None:
        ranges = {
            rank: (_Range(*figures[at : at + 2]), _Range(*figures[at + 2 : at + 4]))
            for rank, at in enumerate(range(0, 4 * len(self._hostnames), 4))
            if figures[at] > -math.inf
        }
        if not ranges:
            return
        waits = [-each for each in figures[-len(numbers) :] if each > -math.inf]
        self.least_wait, self.since = statistics.median(waits), numbers.start
        self._times = {rank: (first.middle, last.middle) for rank, (first, last) in ranges.items()}
        suspects = self._suspects(ranges, is_stale)
        self._slow_for = {
            each.rank: self._slow_for.get(each.rank, 0) + len(numbers) for each in suspects
        }
        self.named = tuple(
            each for each, needed in suspects.items() if self._slow_for[each.rank] >= needed
        )
        lasting = [each for each in self.named if self._slow_for[each.rank] >= _LASTING_IF_GLARING]
        if self._rank == 0 and (new := [e for e in lasting if e.rank not in self._warned_of]):
            self._warned_of.update(each.rank for each in new)
            _LOG.warning("the other ranks wait for a straggler: %s", describe(new))

    def levelling(self) -> str | None:
        """By what to scale the batches so that all ranks end together, if some compute slowly."""
        slow = [each.rank for each in self.named if each.part == "in"]
        times = self._times.values()
        if not slow or not all(passes for _, passes in times):
            return None
        # Each rank then takes `step`, and the factors average 1.
        step = sum(1 + outside / passes for outside, passes in times) / sum(1 / p for _, p in times)
        factors = {r: max(0.0, step - outside) / p for r, (outside, p) in self._times.items()}
        listed = ", of ".join(f"rank {rank} by {factors.pop(rank):.2f}" for rank in slow)
        others = statistics.fmean(factors.values())
        return (
            f"to level the ranks, multiply the batch of {listed}, and the others' by {others:.2f}"
        )

    def _suspects(
        self, ranges: Mapping[int, tuple[_Range, _Range]], is_stale: bool
    ) -> dict[Straggler, int]:
        """The ranks that are slow now, each with the steps for which its delay must last."""
        busy = {rank: sum(part.middle for part in parts) for rank, parts in ranges.items()}
        step = max(busy.values()) + self.least_wait
        notable, glaring = (max(share * step, least) for share, least in (_NOTABLE, _GLARING))
        if not is_stale:
            # A rank that is slow in one part but fast in the other holds nobody up.
            least_busy = statistics.median_low(busy.values()) - notable
        elif self.least_wait < notable:
            # The ranks leave a step at different times, so one may wait in the user's collectives.
            least_busy = min(busy.values()) + notable
        else:
            return {}  # the pipeline has time to spare, even on the slowest rank

        suspects: dict[int, tuple[Straggler, int]] = {}
        explained = 0.0
        for index, part in enumerate(_PARTS):
            own = {rank: parts[index] for rank, parts in ranges.items()}
            ordered = sorted(own.values(), key=lambda each: each.high)
            usual = statistics.median_low(each.high for each in ordered)
            limit = min(usual, _FAR_SLOWER * ordered[0].high) + explained
            others = statistics.median(each.middle for each in ordered if each.high <= limit)
            for rank, each in own.items():
                if each.low - limit >= notable and busy[rank] >= least_busy:
                    needed = (
                        _LASTING_IF_GLARING * index if each.low - limit >= glaring else _LASTING
                    )
                    found = Straggler(rank, self._hostnames[rank], part, each.middle, others)
                    suspects.setdefault(rank, (found, needed))
            # Ranks also wait for a late one in forward, where DDP broadcasts the buffers.
            explained = max((each.seconds - others for each, _ in suspects.values()), default=0.0)
        return dict(sorted(suspects.values()))


def describe(stragglers: Sequence[Straggler]) -> str:
    """The worst in full, and the others by their ranks."""
    worst = max(stragglers, key=lambda each: each.seconds - each.usual)
    others = [str(each.rank) for each in stragglers if each is not worst]
    listed = ", ".join(others[:8]) + (f" and {len(others) - 8} more" if len(others) > 8 else "")
    return str(worst) + (f"; also slow: rank {listed}" if others else "")
