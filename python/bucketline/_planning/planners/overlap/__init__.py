"""Moves all-gathers into the next forward pass. `cuts` and `shares` propose; the graph judges."""

from collections.abc import Iterator, Sequence

from bucketline._planning.model.costs import CostedGroup
from bucketline._planning.model.halves import HalfCosts, halving_algorithms
from bucketline._planning.planners.overlap.cuts import promising_stops
from bucketline._planning.planners.overlap.shares import SLOWER_LINK, Shares
from bucketline._planning.planners.problem import Problem, in_order

_LEAST_GAIN = 0.02
_LEAST_STEP_FORWARD = 1e-5
# In groups simulated, so that the same profile always gives the same plan.
_EFFORT = 1500
# Where compute lags behind its profile, the link seems so much faster, and would run dry.
_FASTER_LINK = 0.85
# Shares are fitted to links this many times as slow. A busy link must not idle, while one with
# time to spare should leave some of it in the forward pass.
_PACES = (1.0, 0.95, _FASTER_LINK, SLOWER_LINK)


def with_overlap(
    problem: Problem,
    plain: list[CostedGroup],
    algorithms: Sequence[str] | None,
    *,
    regroups: bool,
    splits: bool,
) -> list[CostedGroup]:
    """A plan that defers all-gathers, or `plain` where none gains enough over it."""
    workload, network = problem.workload, problem.costs.network
    to_beat = problem.step_time(plain) * (1 - _LEAST_GAIN)
    if (
        workload.compute >= to_beat
        or not network.spare_core
        or not halving_algorithms(network, algorithms)
        or not workload.knows_first_uses
    ):
        return plain
    costs = HalfCosts(workload, network, algorithms, problem.costs.compression)
    search = _Search(problem, Shares(problem, costs, splits))
    groupings = [plain]
    if regroups:
        groupings += map(problem.groups_ending_at, promising_stops(problem, costs))
    best = search.improved(search.best_of(groupings), regroups)
    return best if problem.step_time(best) < to_beat else plain


class _Search:
    def __init__(self, problem: Problem, shares: Shares) -> None:
        self._problem, self._shares = problem, shares

    def best_of(self, groupings: list[list[CostedGroup]]) -> list[CostedGroup]:
        fitted = (self._shares.fitted(groups, 1.0) for groups in groupings)
        finalists = sorted(fitted, key=self._judge)[:2]
        return min((each for groups in finalists for each in self._others(groups)), key=self._judge)

    def improved(self, groups: list[CostedGroup], regroups: bool) -> list[CostedGroup]:
        best, effort = self._judge(groups), _EFFORT
        position = unchanged = 0
        while unchanged < len(groups) and effort > 0:
            position, unchanged = (position - 1) % len(groups), unchanged + 1
            for changed in self._changes(groups, position, regroups):
                effort -= len(changed)
                if (seconds := self._judge(changed)) < best * (1 - _LEAST_STEP_FORWARD):
                    best, groups, unchanged = seconds, changed, 0
                    break
        return groups

    def _judge(self, groups: list[CostedGroup]) -> float:
        def on_link(factor: float) -> float:
            return self._problem.step_time([group.slowed(factor) for group in groups])

        return on_link(1.0) + on_link(SLOWER_LINK) + on_link(_FASTER_LINK) / 2

    def _others(self, groups: list[CostedGroup]) -> Iterator[list[CostedGroup]]:
        """The same groups with other shares."""
        yield from (self._shares.fitted(groups, pace) for pace in _PACES)
        count = len(groups)
        for first in range(0, count, 1 + count // 6):
            yield self._shares.given(groups, [0.0] * first + [1.0] * (count - first))

    def _changes(
        self, groups: list[CostedGroup], position: int, regroups: bool
    ) -> Iterator[list[CostedGroup]]:
        shares = [group.halves.share if group.halves else 0.0 for group in groups]
        for share in sorted({0.0, 1.0} - {shares[position]}):
            yield self._shares.given(groups, [*shares[:position], share, *shares[position + 1 :]])
        group = groups[position]
        following = next((g for g in groups[position + 1 :] if g.dtype == group.dtype), None)
        if regroups and following is not None:
            others = [each for each in groups if each is not group and each is not following]
            both = self._problem.group(group.buckets + following.buckets)
            yield self._shares.fitted(in_order([*others, both]), 1.0)
