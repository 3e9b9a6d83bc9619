"""The best way to cut the buckets into groups on one lane, by dynamic programming.

A plan for the first j buckets leaves the lane free at some time, and has cost the training thread
some time. Where sending takes nothing from compute, the plan that ends first is all that matters:

    end[j] = min over i < j of  max(end[i], ready[j]) + cost(buckets i to j)

Otherwise one that ends later with fewer groups may win, so each j keeps every plan that no other
beats on both counts. Times are on the clock of the backward pass, which runs slow beside a
collective and stands still during a submit.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from bucketline._planning.model.costs import Costs, Floats
from bucketline._planning.planners.problem import Problem

# Charged for each group, so that the fewest groups win a tie.
_TIE_BREAK = 1e-12


def best_stops(
    problem: Problem,
    allowed: Sequence[int],
    kept: int,
    scale: float = 1.0,
    rebate: float = 0.0,
) -> list[int]:
    """Where the groups end, chosen among `allowed`, which rises to the number of buckets.

    At most `kept` plans are kept for each stop. Each group is taken to cost `scale` times as
    much as it does, less `rebate`.
    """
    network = problem.costs.network
    submit, slowdown = network.submit, network.contention
    pace = slowdown.collectives / slowdown.compute
    stolen = min(1.0, slowdown.stolen)
    weight_of_end = (1 - stolen) / pace

    stops = [0, *allowed]
    group_costs = group_costs_between(problem, problem.costs, stops)
    capacity = 1 + kept * len(allowed)
    ends, losses = np.zeros(capacity), np.zeros(capacity)
    places, parents = np.zeros(capacity, np.intp), np.zeros(capacity, np.intp)
    count = best = 1
    for place in range(1, len(stops)):
        seconds = (scale * group_costs(place) - rebate)[places[:count]]
        end = np.maximum(ends[:count] - submit, problem.ready[stops[place] - 1]) + pace * seconds
        if kept > 1 and place + 1 < len(stops):
            # Nothing is gained by being free before the next group could start.
            np.maximum(end, problem.ready[stops[place + 1] - 1] + submit, out=end)
        loss = losses[:count] + stolen * seconds + (submit + _TIE_BREAK)
        chosen = _unbeaten(loss + weight_of_end * end, loss, kept)
        added = slice(count, count + len(chosen))
        ends[added], losses[added] = end[chosen], loss[chosen]
        places[added], parents[added] = place, chosen
        best, count = count, added.stop

    result = []
    while best:
        result.append(stops[places[best]])
        best = int(parents[best])
    return result[::-1]


def spread(problem: Problem, most: int) -> list[int]:
    """Up to `most` places for a group to end: even in time, even in bytes, dense at the end."""
    if problem.count <= most:
        return list(range(1, problem.count + 1))
    shares = np.linspace(0, 1, most // 3)
    by_time = np.searchsorted(problem.ready, shares * problem.ready[-1], "right")
    by_bytes = np.searchsorted(np.cumsum(problem.sizes), shares * problem.workload.bytes, "right")
    near_end = problem.count + 1 - np.geomspace(1, problem.count, most // 3).astype(int)
    return sorted({int(stop) for stop in (*by_time, *by_bytes, *near_end)} - {0})


def _unbeaten(score: Floats, loss: Floats, kept: int) -> NDArray[np.intp]:
    """The plans that no other matches in both score and loss, the lowest score first."""
    lowest = score.argmin()
    if kept == 1:
        return np.array([lowest])
    inside = np.flatnonzero((loss <= loss[lowest]) & (score <= score[loss.argmin()]))
    ranked = inside[loss[inside].argsort()]
    least_so_far = np.minimum.accumulate(score[ranked])
    improves = np.concatenate(([True], least_so_far[1:] < least_so_far[:-1]))
    front: NDArray[np.intp] = ranked[improves][::-1]
    if len(front) > kept:
        return front[np.linspace(0, len(front) - 1, kept).astype(np.intp)]
    return front


def group_costs_between(
    problem: Problem, costs: Costs, stops: Sequence[int]
) -> Callable[[int], Floats]:
    """Maps a place in `stops` to the cost of sending all since each earlier place."""
    sizes = np.array(list(map(costs.weight, problem.workload.buckets)), np.float64)
    sums = {}
    for dtype, indices in problem.indices_by_dtype.items():
        members_before = np.searchsorted(indices, stops)
        bytes_before = np.concatenate(([0.0], np.cumsum(sizes[indices])))[members_before]
        sums[dtype] = members_before, bytes_before

    def costs_up_to(place: int) -> Floats:
        total = np.zeros(place)
        for dtype, (members_before, bytes_before) in sums.items():
            present = members_before.searchsorted(members_before[place])
            if present:
                sent = bytes_before[place] - bytes_before[:present]
                total[:present] += costs.totals(sent, dtype)
        return total

    return costs_up_to
