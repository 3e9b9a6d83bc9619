"""The best way to cut the buckets into groups on one lane, by dynamic programming.

    end[j] = min over i < j of  max(end[i], ready[j]) + cost(buckets i to j)

That is exact where sending takes nothing from compute. Otherwise each j keeps the plan with the
least sum of its end and of what compute has lost. Times are on the clock of the backward pass,
which runs slow beside a collective and stands still while one is submitted.
"""

import numpy as np

from bucketline._planning.model.plan import Group
from bucketline._planning.planners.problem import Problem

# Time and memory grow with the square of the places where a group may end.
_PLACES = 800
# Charged for each group, so that the fewest groups win a tie.
_TIE_BREAK = 1e-12


class Optimum:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._places = problem, _places(problem.count)
        # Row j and column i are for the buckets between those places, in a group for each dtype.
        self._seconds, self._groups = np.zeros((2, len(self._places), len(self._places)))
        for dtype, indices in problem.workload.by_dtype(range(problem.count)).items():
            counts = np.searchsorted(indices, self._places)
            sums = np.pad(problem.costs.effective_bytes[:, indices].cumsum(1), ((0, 0), (1, 0)))[
                :, counts
            ]
            rows, columns = np.nonzero(counts[:, None] > counts)
            totals = problem.costs.totals(sums[:, rows] - sums[:, columns], dtype)
            self._seconds[rows, columns] += totals.min(0)
            self._groups[rows, columns] += 1

    def groups(self, startups: float = 1.0, transfers: float = 1.0) -> list[Group]:
        """The best ones if start-ups and transfers took so many times as long as they do."""
        problem, places = self._problem, self._places
        submit, slowdown = problem.network.submit, problem.network.contention
        stolen, pace = min(1.0, slowdown.stolen), slowdown.pace
        costs = transfers * self._seconds + (startups - transfers) * problem.startup * self._groups
        ends, losses = np.zeros((2, len(places)))
        parents = [0] * len(places)
        for j in range(1, len(places)):
            end = np.maximum(ends[:j] - submit, problem.ready[places[j] - 1]) + pace * costs[j, :j]
            if j + 1 < len(places):
                # Nothing is gained by being free before the next group could start.
                end = np.maximum(end, problem.ready[places[j + 1] - 1] + submit)
            loss = losses[:j] + stolen * costs[j, :j] + submit + _TIE_BREAK
            i = parents[j] = int((loss + (1 - stolen) / pace * end).argmin())
            ends[j], losses[j] = end[i], loss[i]

        chosen = [len(places) - 1]
        while chosen[-1]:
            chosen.append(parents[chosen[-1]])
        return problem.groups_ending_at(places[j] for j in chosen)


def _places(count: int) -> list[int]:
    """Between all buckets, or if those are too many, most densely near the end."""
    if count <= _PLACES:
        return list(range(count + 1))
    spread = np.linspace(0, count, _PLACES // 2), count + 1 - np.geomspace(1, count, _PLACES // 2)
    return sorted({int(place) for place in np.concatenate(spread)})
