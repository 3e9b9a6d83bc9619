"""The `auto` plan: the optimum for one lane, then a search over groups and lanes together."""

from collections.abc import Iterable, Iterator

import numpy as np

from bucketline.planning import rules
from bucketline.planning.jobs import Job, Problem
from bucketline.planning.local_search import improve
from bucketline.planning.optimum import best_stops
from bucketline.planning.step_time import STALE_STEPS, step_time

# The optimum takes time in the square of the places where a group may end.
_PLACES = 4000
_PLACES_WITH_TRADE_OFFS = 300
_PLANS_KEPT = 64
# In groups simulated; see `improve`.
_SEARCH_EFFORT = 10_000
_FIXED_SIZES_EFFORT = 400_000
# A second lane adds contention that no model captures, so it must earn more than this share.
_SECOND_LANE_GAIN = 0.002
_SAME_TIME = 1e-12


def auto(problem: Problem) -> list[Job]:
    rivals = [rules.single(problem), rules.mg_wfbp(problem), rules.wfbp(problem)]
    rivals += [rules.stock_ddp(problem), *_fixed_sizes(problem)]
    one_lane_time, one_lane = _fastest(problem, [*_one_lane_optima(problem), *rivals])
    if problem.staleness or len(problem.indices_by_dtype) > 1:
        one_lane_time, one_lane = _fastest(problem, [improve(problem, one_lane, 1, _SEARCH_EFFORT)])

    overtaking_time, overtaking = _fastest(problem, [rules.asc_wfbp(problem)])
    seeds = [one_lane, overtaking, *_alternating(problem)]
    best_time, best = _fastest(problem, seeds)
    if problem.lanes > 1:
        best_time, best = _fastest(problem, [improve(problem, best, problem.lanes, _SEARCH_EFFORT)])
    needed = max(one_lane_time * (1 - _SECOND_LANE_GAIN), 0)
    return best if best_time < needed or overtaking_time < one_lane_time else one_lane


def _fastest(problem: Problem, plans: Iterable[list[Job]]) -> tuple[float, list[Job]]:
    """Of plans equally fast, the one with the fewest lanes and groups."""
    distinct = {tuple((job.buckets[-1], job.lane) for job in jobs): jobs for jobs in plans}
    timed = [(step_time(problem, jobs), jobs) for jobs in distinct.values()]
    least = min(seconds for seconds, _ in timed) * (1 + _SAME_TIME)
    tied = (each for each in timed if each[0] <= least)
    return min(tied, key=lambda each: (max(job.lane for job in each[1]), len(each[1])))


def _one_lane_optima(problem: Problem) -> Iterator[list[Job]]:
    places = _spread(problem, _PLACES_WITH_TRADE_OFFS)
    if len(places) < problem.count:
        earliest = best_stops(problem, _spread(problem, _PLACES), kept=1)
        yield problem.jobs_ending_at(earliest)
        places = sorted({*_spread(problem, 100), *earliest[-_PLACES_WITH_TRADE_OFFS:]})
    yield problem.jobs_ending_at(best_stops(problem, places, _PLANS_KEPT))


def _alternating(problem: Problem) -> Iterator[list[Job]]:
    """Groups that take the lanes in turn, cut as if that made them cheaper."""
    interference = problem.costs.network.interference
    startup = problem.costs.of(0, problem.dtypes[0]).total
    places = _spread(problem, _PLACES_WITH_TRADE_OFFS)
    for lanes in sorted({min(problem.lanes, 2), problem.lanes} - {1}):
        transfer_share = min(1, interference.transfer_slowdown(lanes) / lanes)
        for startup_share in (1 / lanes, 0.1):
            stops = best_stops(
                problem,
                places,
                kept=1,
                discount=lambda seconds, a=startup_share, b=transfer_share: (  # type: ignore[misc]
                    startup * a + (seconds - startup) * b
                ),
            )
            jobs = problem.jobs_ending_at(stops)
            yield [job._replace(lane=number % lanes) for number, job in enumerate(jobs)]


def _fixed_sizes(problem: Problem) -> Iterator[list[Job]]:
    """Every different plan of fixed size, or an even sample where there are too many."""
    network = problem.costs.network
    slowdown = network.interference
    takes_from_compute = network.submit > 0 or slowdown.compute > 1
    optimum_is_exact = (
        len(problem.indices_by_dtype) == 1
        and not problem.staleness
        and problem.count <= (_PLACES_WITH_TRADE_OFFS if takes_from_compute else _PLACES)
        and slowdown.collectives * (1 - 1 / slowdown.compute) <= 1
    )
    if optimum_is_exact:
        return
    steps = STALE_STEPS if problem.staleness else 1
    tries = _FIXED_SIZES_EFFORT // (problem.count * steps * 25)
    cap, total = 1, problem.workload.bytes
    while cap <= total and tries > 0:
        jobs = rules.fixed_size(problem, cap)
        yield jobs
        filled = (sum(map(problem.sizes.__getitem__, job.buckets)) for job in jobs)
        # The groups stay as they are until the cap passes the smallest of the full ones.
        cap = min((size for size in filled if size >= cap), default=total) + 1
        tries -= 1
        if tries < problem.count**2 // 4:
            cap = max(cap, total // 512, int(cap * (total / cap) ** (1 / (tries + 1))))


def _spread(problem: Problem, most: int) -> list[int]:
    """Up to `most` places for a group to end: even in time, even in bytes, dense at the end."""
    if problem.count <= most:
        return list(range(1, problem.count + 1))
    shares = np.linspace(0, 1, most // 3)
    by_time = np.searchsorted(problem.ready, shares * problem.ready[-1], "right")
    by_bytes = np.searchsorted(np.cumsum(problem.sizes), shares * problem.workload.bytes, "right")
    near_end = problem.count + 1 - np.geomspace(1, problem.count, most // 3).astype(int)
    return sorted({int(stop) for stop in (*by_time, *by_bytes, *near_end)} - {0})
