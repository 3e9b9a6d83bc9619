"""The plans that follow from a rule: the papers' four, and stock DDP's."""

from bucketline._planning.model.plan import Group
from bucketline._planning.planners.problem import Problem, in_order


def wfbp(problem: Problem) -> list[Group]:
    """Every bucket on its own."""
    return [problem.group([index]) for index in range(problem.count)]


def single(problem: Problem) -> list[Group]:
    """One group for each dtype."""
    return problem.groups_between(0, problem.count)


def mg_wfbp(problem: Problem) -> list[Group]:
    """A bucket joins the open group if it is ready before that group's start-up would end."""
    groups: list[Group] = []
    first, link_free = 0, 0.0
    for stop in range(1, problem.count + 1):
        start = max(link_free, problem.ready[stop - 1])
        if stop < problem.count and problem.ready[stop] < start + problem.startup:
            continue
        closed = problem.groups_between(first, stop)
        first, link_free = stop, start + problem.cost(closed).total
        groups += closed
    return groups


def asc_wfbp(problem: Problem) -> list[Group]:
    """A bucket joins the open group if that has not started, and overtakes it if it is running."""
    sharing = problem.network.contention.transfers - 1
    lane_free = [0.0] * min(problem.lanes, 2)
    groups: list[Group] = []
    first = lane = 0
    for stop in range(1, problem.count + 1):
        start = max(lane_free[lane], problem.ready[stop - 1])
        if stop < problem.count and problem.ready[stop] < start:
            continue
        closed = problem.groups_between(first, stop, lane)
        groups += closed
        first, other = stop, (lane + 1) % len(lane_free)
        _, startup, transfer = problem.cost(closed)
        end = start + startup + transfer
        # Both transfers lose time for as long as they share the link.
        shared = 0.0 if other == lane else min(transfer, max(0, lane_free[other] - end + transfer))
        lane_free[other] += shared * sharing
        lane_free[lane] = end + shared * sharing
        if stop < problem.count and problem.ready[stop] < lane_free[lane]:
            lane = other
        elif stop < problem.count and problem.ready[stop] >= lane_free[0]:
            lane = 0
    return groups


def stock_ddp(problem: Problem) -> list[Group]:
    return in_order(map(problem.group, problem.workload.ddp_buckets()))


BY_NAME = {
    "wfbp": wfbp,
    "single": single,
    "mg-wfbp": mg_wfbp,
    "asc-wfbp": asc_wfbp,
    "ddp": stock_ddp,
}
