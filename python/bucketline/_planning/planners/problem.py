"""What a plan is wanted for, and the groups that can be made for it."""

import itertools
from collections.abc import Hashable, Iterable, Sequence

from bucketline._planning.model.costs import CostedGroup, Costs
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.training_graph import TrainingGraph


class Problem:
    def __init__(self, workload: Workload, costs: Costs, lanes: int, staleness: int) -> None:
        self.workload = workload
        self.costs = costs
        self.lanes = lanes
        self.staleness = staleness
        self.count = len(workload.buckets)
        self.ready = [bucket.ready for bucket in workload.buckets]
        self.sizes = [bucket.bytes for bucket in workload.buckets]
        self.weights = list(map(costs.weight, workload.buckets))
        self.dtypes = [bucket.dtype for bucket in workload.buckets]
        self.indices_by_dtype = self._by_dtype(range(self.count))
        self._step_times: dict[Hashable, float] = {}

    def group(self, buckets: Iterable[int], lane: int = 0) -> CostedGroup:
        indices = tuple(buckets)
        last = indices[-1]
        cost = self.costs.of(sum(map(self.weights.__getitem__, indices)), self.dtypes[last])
        return CostedGroup(indices, self.dtypes[last], self.ready[last], cost, lane)

    def groups_between(self, start: int, stop: int, lane: int = 0) -> list[CostedGroup]:
        """One group for each dtype among neighbouring buckets."""
        if len(self.indices_by_dtype) == 1:
            return [self.group(range(start, stop), lane)]
        parts = self._by_dtype(range(start, stop)).values()
        return in_order(self.group(indices, lane) for indices in parts)

    def groups_ending_at(self, stops: Sequence[int]) -> list[CostedGroup]:
        spans = itertools.pairwise([0, *stops])
        return [group for start, stop in spans for group in self.groups_between(start, stop)]

    def step_time(self, groups: Sequence[CostedGroup]) -> float:
        """On equal ranks. The search asks this thousands of times."""
        key = tuple([(group.buckets[-1], group.cost, group.lane, group.halves) for group in groups])
        if (seconds := self._step_times.get(key)) is None:
            graph = TrainingGraph(self.workload, self.costs.network, groups, self.staleness)
            seconds = self._step_times[key] = graph.run().step
        return seconds

    def _by_dtype(self, indices: Iterable[int]) -> dict[str, list[int]]:
        parts: dict[str, list[int]] = {}
        for index in indices:
            parts.setdefault(self.dtypes[index], []).append(index)
        return parts


def in_order(groups: Iterable[CostedGroup]) -> list[CostedGroup]:
    return sorted(groups, key=lambda group: group.buckets[-1])
