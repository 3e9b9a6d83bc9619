"""How much of each group is gathered late, and in which order."""

import itertools
from collections.abc import Sequence

from bucketline._planning.model.costs import CostedGroup
from bucketline._planning.model.halves import HalfCosts
from bucketline._planning.planners.problem import Problem
from bucketline._planning.simulator.deadlines import Deadlines

# A plan should also do well on a link this many times as slow as it measured.
SLOWER_LINK = 1.05
_DIGITS = 4


class Shares:
    """Without `splits`, a group is gathered all early or all late."""

    def __init__(self, problem: Problem, costs: HalfCosts, splits: bool) -> None:
        self._problem, self._costs, self._splits = problem, costs, splits
        slowdown = problem.costs.network.contention
        # The link's time on the clock of compute, since both run slow beside each other.
        self._pace = slowdown.collectives / slowdown.compute
        self._forms: dict[tuple[tuple[int, ...], float], CostedGroup] = {}

    def given(self, groups: Sequence[CostedGroup], shares: Sequence[float]) -> list[CostedGroup]:
        """The all-gathers go in the order of need."""
        result = [self._form(group, share) for group, share in zip(groups, shares, strict=True)]
        for turn, number in enumerate(_by_need(result)):
            if halves := result[number].halves:
                result[number] = result[number]._replace(halves=halves._replace(turn=turn))
        return result

    def fitted(self, groups: Sequence[CostedGroup], pace: float) -> list[CostedGroup]:
        """Defers what shortens backward, and arrives in time on a link `pace` times as slow."""
        return self.given(groups, self._trimmed(groups, self._most_in_time(groups, pace)))

    def _most_in_time(self, groups: Sequence[CostedGroup], pace: float) -> list[float]:
        """The last groups come first, as for the forward bound."""
        pace *= self._pace
        whole = [self._form(group, 1.0) for group in groups]
        deadlines = self._deadlines(whole)
        link, shares = Deadlines(deadlines), [0.0] * len(groups)
        for number in reversed(range(len(groups))):
            if (halves := whole[number].halves) is None:
                continue
            _, startup, transfer = halves.late
            wanted = halves.late.total * pace
            room = link.room(deadlines[number], wanted)
            moved = room / pace - startup
            if room == wanted:
                shares[number] = 1.0
            elif not self._splits:
                # Forward waits for what does not fit, which backward would have waited for too.
                shares[number] = float(room > wanted / 2)
            elif moved > startup + halves.bookkeeping:
                shares[number] = round(moved / transfer, _DIGITS)
            if shares[number]:
                link.take(deadlines[number], room)
        return shares

    def _deadlines(self, groups: Sequence[CostedGroup]) -> list[float]:
        """Each group's first use, counted from the end of the norms, if nothing waits."""
        deadlines = [0.0] * len(groups)
        ahead = self._problem.workload.rest - sum(g.halves.update for g in groups if g.halves)
        for number in _by_need(groups):
            if halves := groups[number].halves:
                deadlines[number] = ahead + halves.needed
                ahead += halves.update + halves.bookkeeping
        return deadlines

    def _trimmed(self, groups: Sequence[CostedGroup], shares: Sequence[float]) -> list[float]:
        """Deferring has its price, so a group for which backward has time is not deferred."""
        pace = self._pace * SLOWER_LINK
        loads = [
            pace * self._form(group, share).before_norms
            for group, share in zip(groups, shares, strict=True)
        ]
        from_here = list(itertools.accumulate(reversed(loads)))[::-1]
        last_end = max(group.ready + load for group, load in zip(groups, from_here, strict=True))
        trimmed, free = [], 0.0
        for group, share, load, onwards in zip(groups, shares, loads, from_here, strict=True):
            start, whole = max(free, group.ready), pace * self._form(group, 0.0).cost.total
            has_time = start + whole + onwards - load <= last_end
            trimmed.append(0.0 if has_time else share)
            free = start + (whole if has_time else load)
        return trimmed

    def _form(self, group: CostedGroup, share: float) -> CostedGroup:
        key = (group.buckets, share)
        if key not in self._forms:
            form, buckets = self._problem.group(group.buckets), self._problem.workload.buckets
            if share and all(buckets[index].needed is not None for index in group.buckets):
                form = self._costs.deferring(form, share)
            self._forms[key] = form
        return self._forms[key]


def _by_need(groups: Sequence[CostedGroup]) -> list[int]:
    """The numbers of the deferred groups."""
    needs = [(each.halves.needed, -number) for number, each in enumerate(groups) if each.halves]
    return [-number for _, number in sorted(needs)]
