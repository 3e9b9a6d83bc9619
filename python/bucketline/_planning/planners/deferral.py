"""Moves all-gathers into the next forward pass, where the simulator finds that it gains.

A group leaves with its last bucket and is needed with its first use, so small groups can defer the
most. But each costs start-ups and bookkeeping. The planner therefore tries a few ways to cut the
buckets, and then adds and removes single cuts where that gains. In each trial, every group defers
what arrives in time.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bucketline._planning.model.halves import halves_of
from bucketline._planning.model.plan import Group
from bucketline._planning.planners.problem import Problem
from bucketline._planning.simulator.bounds import Deadlines

_LEAST_GAIN = 0.02
_PARTS = (2, 4, 8, 16, 32)
_PARTS_TO_REFINE = 16
_MOST_TRIALS = 64
_DIGITS = 4


def with_deferral(
    problem: Problem, plain: list[Group], *, regroups: bool, splits: bool
) -> list[Group]:
    """A plan that defers all-gathers, or `plain` where none gains enough over it.

    Without `splits`, a group is gathered all early or all late.
    """
    to_beat = problem.step_time(plain) * (1 - _LEAST_GAIN)
    if problem.workload.compute >= to_beat:
        return plain
    groups = _regrouped(problem, plain, splits) if regroups else plain
    # Deferring a group can be of no use once earlier ones are deferred too. And if it is not
    # deferred, its update comes first and hides the others' all-gathers.
    best, left_out = _deferring(problem, groups, splits), list[int]()
    for number in range(min(len(groups), _MOST_TRIALS)):
        trial = _deferring(problem, groups, splits, [*left_out, number])
        if problem.step_time(trial) <= problem.step_time(best):
            best, left_out = trial, [*left_out, number]
    return best if problem.step_time(best) < to_beat else plain


def _regrouped(problem: Problem, plain: list[Group], splits: bool) -> list[Group]:
    def timed(stops: set[int]) -> tuple[float, set[int]]:
        groups = _deferring(problem, problem.groups_ending_at(stops), splits)
        return problem.step_time(groups), stops

    cuts = [stops for parts in _PARTS for stops in _cuts(problem, parts)]
    best = min(map(timed, [{each.buckets[-1] + 1 for each in plain}, *cuts]))
    for stop in sorted(best[1].union(*_cuts(problem, _PARTS_TO_REFINE)), reverse=True):
        best = min(best, timed(best[1] ^ {stop}))
    return problem.groups_ending_at(best[1])


def _cuts(problem: Problem, parts: int) -> list[set[int]]:
    """Into parts of equal time, of equal bytes, and of both."""
    shares, sent = np.arange(1, parts) / parts, problem.costs.effective_bytes.min(0).cumsum()
    # The last group can defer nothing, and leaves when backward ends. So it must be small.
    moments = np.append(shares, 1 - np.array([0.5, 0.2]) / parts) * problem.ready[-1]
    by_time = np.searchsorted(problem.ready, moments, "right")
    by_bytes = np.searchsorted(sent, shares * sent[-1]) + 1
    # A bucket that cannot be deferred must not hold its neighbours back.
    borders = np.flatnonzero(np.diff([b.needed is None for b in problem.workload.buckets])) + 1
    return [{*map(int, (*s, *borders))} for s in (by_time, by_bytes, (*by_time, *by_bytes))]


def _deferring(
    problem: Problem, groups: Sequence[Group], splits: bool, left_out: Sequence[int] = ()
) -> list[Group]:
    """All but those `left_out` defer what shortens backward and arrives in time."""
    workload, costs, pace = problem.workload, problem.costs, problem.network.contention.pace
    halves = {
        number: halves_of(Group(group.buckets, deferred=1.0), workload, costs)
        for number, group in enumerate(groups)
        if number not in left_out
        and all(workload.buckets[at].needed is not None for at in group.buckets)
    }
    by_need = sorted(halves, key=lambda number: (halves[number].needed, -number))

    # Each group's first use, counted from the end of the norms, if nothing waits.
    deadlines = [0.0] * len(groups)
    ahead = workload.rest - sum(each.update for each in halves.values())
    for number in by_need:
        deadlines[number] = ahead + halves[number].needed
        ahead += halves[number].update + halves[number].bookkeeping

    link, result = Deadlines(deadlines), [replace(each, lane=0) for each in groups]
    ready = np.array([problem.ready[each.buckets[-1]] for each in groups])
    loads = np.array([pace * costs.of(each.buckets).total for each in groups])  # before the norms
    # The last groups defer first, since every earlier group's delay includes theirs.
    for number in sorted(halves, reverse=True):
        algorithm, startup, transfer = half = halves[number].late
        wanted = pace * half.total
        room = link.room(deadlines[number], wanted)
        # Forward waits for what does not fit, which backward would have waited for too.
        is_whole = room == wanted or (not splits and room > wanted / 2)
        moved = (room / pace - startup) * splits
        load = pace * (half.total if is_whole else 2 * half.total - moved)
        # Sending ends with the latest of these, and deferring helps only those up to this group.
        ends = ready + loads[::-1].cumsum()[::-1]
        most_gain = ends[: number + 1].max() - ends[number + 1 :].max(initial=0)
        if min(loads[number] - load, most_gain) > halves[number].bookkeeping:
            link.take(deadlines[number], room)
            loads[number], turn = load, by_need.index(number)
            share = 1.0 if is_whole else round(max(0.0, moved) / transfer, _DIGITS)
            result[number] = Group(groups[number].buckets, 0, algorithm, share, turn)
    return result
