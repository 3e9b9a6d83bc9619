"""Gives a plan room for a link that is slower than it measured.

The fastest plan has no more groups than it needs, so each ends just in time. Where the link is
not always busy, a few more groups cost next to nothing and keep a late one from delaying the step.
"""

import math

from bucketline._planning.model.costs import CostedGroup
from bucketline._planning.planners.local_search import improve
from bucketline._planning.planners.optimum import best_stops, spread
from bucketline._planning.planners.problem import Problem

_SLOWER_LINK = 1.2
_MOST_GIVEN_UP = 0.001  # of the step on the link as measured
# A group that gains less than this share of the step only follows the noise in the curves.
_GROUP_CHARGE = 1e-4
_EFFORT = 4000


def with_slack(problem: Problem, groups: list[CostedGroup]) -> list[CostedGroup]:
    allowed = problem.step_time(groups) * (1 + _MOST_GIVEN_UP)

    def judge(changed: list[CostedGroup]) -> float:
        as_measured = problem.step_time(changed)
        if as_measured > allowed:
            return math.inf
        slower = problem.step_time([group.slowed(_SLOWER_LINK) for group in changed])
        return as_measured + slower + len(changed) * _GROUP_CHARGE * allowed

    lanes = 1 + max(group.lane for group in groups)
    stops = best_stops(problem, spread(problem, most=200), kept=16, scale=_SLOWER_LINK)
    seeds = sorted([groups, problem.groups_ending_at(stops)], key=judge)
    return min(improve(problem, seeds, lanes, _EFFORT, judge), key=judge)
