"""The `auto` plan: the optimum for one lane, then a search over groups and lanes together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bucketline._planning.model.costs import CostedGroup
from bucketline._planning.planners import rules
from bucketline._planning.planners.local_search import improve
from bucketline._planning.planners.optimum import best_stops, spread
from bucketline._planning.planners.problem import Problem

# The optimum takes time in the square of the places where a group may end.
_PLACES = 4000
_PLACES_WITH_TRADE_OFFS = 300
_PLANS_KEPT = 64
# In groups simulated; see `improve`.
_SEARCH_EFFORT = 10_000
_FIXED_SIZES_EFFORT = 20_000
_BUCKETS_FOR_EVERY_SIZE = 64
# A second lane adds contention that no model captures, so it must earn more than this share.
_SECOND_LANE_GAIN = 0.002
_SAME_TIME = 1e-10


class _Timed(NamedTuple):
    seconds: float
    groups: list[CostedGroup]


def auto(problem: Problem) -> list[CostedGroup]:
    one_lane = _best_on_one_lane(problem)
    if problem.lanes == 1:
        return one_lane.groups
    overtaking = _timed(problem, [rules.asc_wfbp(problem)])[0]
    seeds = [one_lane, overtaking, *_timed(problem, _alternating(problem))]
    best = _search(problem, seeds, problem.lanes, _SEARCH_EFFORT)
    earns_its_lanes = best.seconds < one_lane.seconds * (1 - _SECOND_LANE_GAIN)
    must_keep_up = overtaking.seconds < one_lane.seconds * (1 - _SAME_TIME)
    return best.groups if earns_its_lanes or must_keep_up else one_lane.groups


def _best_on_one_lane(problem: Problem) -> _Timed:
    seeds = _timed(problem, [*_one_lane_optima(problem), rules.single(problem)])
    if _optimum_is_exact(problem):
        return _fastest(seeds)
    rivals = [rules.mg_wfbp(problem), rules.wfbp(problem), rules.stock_ddp(problem)]
    rivals += _fixed_sizes(problem)
    if problem.lanes == 1:
        rivals.append(rules.asc_wfbp(problem))
    to_beat = _fastest(seeds).seconds
    seeds += _timed(problem, (groups for groups in rivals if _at_least(problem, groups) < to_beat))
    return _search(problem, seeds, 1, _SEARCH_EFFORT // 2)


def _at_least(problem: Problem, groups: list[CostedGroup]) -> float:
    """A quick bound on the step time of a plan on one lane."""
    workload, network = problem.workload, problem.costs.network
    sending = sum(group.cost.total for group in groups)
    # Each second of sending either waits to the end of the step or slows compute down.
    stolen = min(1.0, network.contention.stolen)
    computing = workload.compute + len(groups) * network.submit + stolen * sending
    return max(computing, sending + (0 if problem.staleness else workload.outside_backward))


def _search(problem: Problem, seeds: list[_Timed], lanes: int, effort: int) -> _Timed:
    best_first = (seed.groups for seed in sorted(seeds, key=lambda seed: seed.seconds))
    improved = improve(problem, best_first, lanes, effort, problem.step_time)
    return _fastest([*seeds, *_timed(problem, improved)])


def _timed(problem: Problem, plans: Iterable[list[CostedGroup]]) -> list[_Timed]:
    distinct = {tuple((each.buckets[-1], each.lane) for each in plan): plan for plan in plans}
    return [_Timed(problem.step_time(groups), groups) for groups in distinct.values()]


def _fastest(plans: list[_Timed]) -> _Timed:
    """Of plans equally fast, the one with the fewest lanes and groups."""
    least = min(plan.seconds for plan in plans) * (1 + _SAME_TIME)
    tied = (plan for plan in plans if plan.seconds <= least)
    return min(tied, key=lambda plan: (max(group.lane for group in plan.groups), len(plan.groups)))


def _one_lane_optima(problem: Problem) -> Iterator[list[CostedGroup]]:
    if problem.count <= _PLACES_WITH_TRADE_OFFS:
        yield problem.groups_ending_at(
            best_stops(problem, range(1, problem.count + 1), _PLANS_KEPT)
        )
        return
    # The plan that ends first, and then fewer groups, from among its stops and some others.
    most = _PLACES_WITH_TRADE_OFFS if problem.staleness else _PLACES
    earliest = best_stops(problem, spread(problem, most), kept=1)
    yield problem.groups_ending_at(earliest)
    places = sorted({*spread(problem, 100), *earliest[-_PLACES_WITH_TRADE_OFFS:]})
    yield problem.groups_ending_at(best_stops(problem, places, _PLANS_KEPT // 4))


def _alternating(problem: Problem) -> Iterator[list[CostedGroup]]:
    """Groups that take the lanes in turn, cut as if that made them cheaper."""
    startup = problem.costs.of(0, problem.dtypes[0]).total
    places = spread(problem, _PLACES_WITH_TRADE_OFFS)
    transfer_share = problem.costs.network.contention.link_share
    for lanes in sorted({2, problem.lanes}):
        for startup_share in (1 / lanes, 0.1):
            rebate = startup * (transfer_share - startup_share)
            stops = best_stops(problem, places, kept=1, scale=transfer_share, rebate=rebate)
            groups = problem.groups_ending_at(stops)
            yield [group._replace(lane=number % lanes) for number, group in enumerate(groups)]


def _optimum_is_exact(problem: Problem) -> bool:
    network = problem.costs.network
    slowdown = network.contention
    takes_from_compute = network.submit > 0 or slowdown.compute > 1
    return (
        len(problem.indices_by_dtype) == 1
        and not problem.staleness
        and problem.count <= (_PLACES_WITH_TRADE_OFFS if takes_from_compute else _PLACES)
        and slowdown.stolen <= 1
    )


def _fixed_sizes(problem: Problem) -> Iterator[list[CostedGroup]]:
    """Every different plan of a fixed size, or a sample where there are too many."""
    total = problem.workload.bytes
    if problem.count > _BUCKETS_FOR_EVERY_SIZE:
        tries = max(4, _FIXED_SIZES_EFFORT // problem.count)
        caps = np.geomspace(1 + total / min(problem.count, 200), 1 + total, tries)
        yield from (rules.fixed_size(problem, int(cap)) for cap in caps)
        return
    cap = 1
    while cap <= total:
        groups = rules.fixed_size(problem, cap)
        yield groups
        filled = (sum(map(problem.sizes.__getitem__, group.buckets)) for group in groups)
        # The groups stay as they are until the cap passes the smallest of the full ones.
        cap = min((size for size in filled if size >= cap), default=total) + 1
