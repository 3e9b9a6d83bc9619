"""What a plan is wanted for, and the groups that can be made for it."""

import itertools
from collections.abc import Iterable, Sequence

from bucketline._planning.model.costs import Cost, Costs
from bucketline._planning.model.plan import Group, Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.simulation import Simulation


class Problem:
    def __init__(self, workload: Workload, costs: Costs, lanes: int, staleness: int) -> None:
        self.workload, self.costs, self.lanes, self.staleness = workload, costs, lanes, staleness
        self.network = costs.network
        self.count = len(workload.buckets)
        self.ready = [bucket.ready for bucket in workload.buckets]
        self.startup = costs.of([0], share=0).total
        self._steps: dict[Plan, float] = {}

    def group(self, buckets: Sequence[int], lane: int = 0) -> Group:
        return Group(tuple(buckets), lane, self.costs.of(buckets).algorithm)

    def groups_between(self, start: int, stop: int, lane: int = 0) -> list[Group]:
        """One group for each dtype among neighbouring buckets."""
        parts = self.workload.by_dtype(range(start, stop)).values()
        return in_order(self.group(indices, lane) for indices in parts)

    def groups_ending_at(self, stops: Iterable[int]) -> list[Group]:
        spans = itertools.pairwise(sorted({0, *stops, self.count}))
        return [group for start, stop in spans for group in self.groups_between(start, stop)]

    def cost(self, groups: Sequence[Group]) -> Cost:
        """Of these groups, one after the other."""
        _, startups, transfers = zip(*(self.costs.of(each.buckets) for each in groups), strict=True)
        return Cost("", sum(startups), sum(transfers))

    def plan(self, groups: Sequence[Group], name: str = "") -> Plan:
        return Plan(name, tuple(groups), self.costs.compression, self.staleness)

    def step_time(self, groups: Sequence[Group]) -> float:
        if (plan := self.plan(groups)) not in self._steps:
            self._steps[plan] = Simulation(self.workload, self.network, plan, costs=self.costs).step
        return self._steps[plan]


def in_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.buckets[-1])
