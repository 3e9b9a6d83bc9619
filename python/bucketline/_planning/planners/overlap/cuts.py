"""Where to cut the buckets into groups whose all-gathers may be deferred.

A group leaves with its last bucket, and is needed with its first use. Going from the last bucket
to the first, each group defers as much as arrives in time. The groups after a cut then leave a
load on the link before the norms, and one after them. Backward's sending ends by a target if

    ready[group] + the load before the norms, of this group and all later ones <= target

for every group. Dynamic programming finds cuts that meet a target, and bisection the least target.
"""

import itertools

import numpy as np

from bucketline._planning.model.halves import GROUP_COST, HalfCosts
from bucketline._planning.planners.optimum import group_costs_between, spread
from bucketline._planning.planners.problem import Problem

_PLACES = 150
_BISECTIONS = 9
# What a second after the norms counts against one before them. It is free until a deadline binds.
_WEIGHTS = (0.1, 0.9)
# Targets this share of a step above the least need fewer groups.
_CONCESSIONS = (0.0, 0.003, 0.01)


def promising_stops(problem: Problem, costs: HalfCosts) -> list[tuple[int, ...]]:
    table = _Table(problem, costs)
    found = set()
    for weight in _WEIGHTS:
        low = problem.workload.backward
        high = low + table.all_at_the_end
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if table.stops(middle, weight) else (middle, high)
        step = high + problem.workload.outside_backward
        found |= {table.stops(high + share * step, weight) for share in _CONCESSIONS}
    return sorted(found - {()})


class _Table:
    """Row i and column j describe the group from place i up to place j, on the clock of compute."""

    def __init__(self, problem: Problem, costs: HalfCosts) -> None:
        workload, network = problem.workload, problem.costs.network
        needs = np.array([-np.inf if b.needed is None else b.needed for b in workload.buckets])
        borders = np.flatnonzero(np.diff(np.isfinite(needs))) + 1
        places = {0, *spread(problem, _PLACES), *borders[-_PLACES // 3 :].tolist()}
        self._places = sorted(places)
        self._ready = np.array([0.0, *problem.ready])[self._places]

        pace = network.contention.collectives / network.contention.compute
        self._whole, halved = np.zeros((2, len(places), len(places)))
        for matrix, each in ((self._whole, problem.costs), (halved, costs.whole)):
            costs_up_to = group_costs_between(problem, each, self._places)
            for place in range(1, len(places)):
                matrix[:place, place] = pace * costs_up_to(place)
        self._startup = pace * costs.half(0, problem.dtypes[0]).total
        least = pace * costs.whole.of(0, problem.dtypes[0]).total
        self._transfer = np.maximum(halved - least, 0.0) / 2
        self._charge = 2 * network.submit + GROUP_COST

        # The updates of later groups are still to come when a group is needed.
        done = np.array([0, *itertools.accumulate(problem.sizes)])[self._places]
        rest = workload.rest - min(workload.update, workload.rest) * done / max(workload.bytes, 1)
        first_needs = np.minimum.reduceat(needs, self._places[:-1])
        self._deadline = np.zeros_like(halved)
        for place in range(len(first_needs)):
            need = np.minimum.accumulate(first_needs[place:])
            self._deadline[place, place + 1 :] = need + rest[place + 1 :]

    @property
    def all_at_the_end(self) -> float:
        return float(self._whole[0, -1])

    def stops(self, target: float, weight: float) -> tuple[int, ...]:
        """Of the groups that meet `target` with the least load; none if it cannot be met."""
        count, startup = len(self._places), self._startup
        before, after, charges = np.zeros((3, count))
        ends = [0] * count
        for place in reversed(range(count - 1)):
            later = slice(place + 1, count)
            transfer, whole = self._transfer[place, later], self._whole[place, later]
            moved = np.minimum(self._deadline[place, later] - after[later] - startup, transfer)
            halved = startup * (1 + (moved < transfer)) + 2 * transfer - moved
            early = before[later] + np.minimum(halved, whole)
            late = after[later] + np.where(halved < whole, moved + startup, 0.0)
            score = early + weight * late + charges[later]
            score[self._ready[later] + early > target] = np.inf
            best = int(score.argmin())
            end = ends[place] = place + 1 + best
            before[place] = early[best] if score[best] < np.inf else np.inf
            after[place], charges[place] = late[best], charges[end] + self._charge
        if before[0] == np.inf:
            return ()
        stops = [ends[0]]
        while stops[-1] < count - 1:
            stops.append(ends[stops[-1]])
        return tuple(self._places[place] for place in stops)
