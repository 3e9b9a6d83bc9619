"""Runs the graph of a few training steps, and reads the results off it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bucketline._planning.model.halves import costed_groups
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.timeline import COMPUTE_TRACK, Event, lane_track
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.tasks import COMPUTE, LOADING, STARTUP, TRANSFER, Task
from bucketline._planning.simulator.training_graph import NEGLIGIBLE, TrainingGraph

_STEPS_SHOWN = 3


class Stretch(NamedTuple):
    """Part of the critical path. `kind` is that of an event in a timeline."""

    kind: str
    seconds: float


class Simulation:
    def __init__(
        self,
        workload: Workload,
        network: Network,
        plan: Plan,
        hosts: Hosts,
        *,
        by_layer: bool = False,
    ) -> None:
        plan.check_covers(workload.buckets)
        self._workload, self._plan = workload, plan
        self._groups = costed_groups(plan, workload, network)
        self._graph = TrainingGraph(
            workload, network, self._groups, plan.staleness, hosts, by_layer
        )
        self.step, self._last = self._graph.run(_STEPS_SHOWN if by_layer else 1)

    def critical_tasks(self) -> list[tuple[Task, float]]:
        """The chain of tasks that sets the length of one step, each with its part of the step."""
        chain = []
        task = self._last
        begin = self._last.end - self.step
        while task.cause is not None and task.end > begin + NEGLIGIBLE:
            chain.append((task, task.end - max(task.start, begin)))
            task = task.cause
        return [each for each in reversed(chain) if each[1] > NEGLIGIBLE]

    def critical_path(self) -> tuple[Stretch, ...]:
        path: list[Stretch] = []
        for task, seconds in self.critical_tasks():
            kind = task.name if task.load in (STARTUP, TRANSFER) else task.kind
            earlier = path.pop().seconds if path and path[-1].kind == kind else 0.0
            path.append(Stretch(kind, earlier + seconds))
        return tuple(path)

    def busy(self) -> float:
        """How long the busiest rank computes in a step, with what sending takes from it."""
        by_rank: defaultdict[int, float] = defaultdict(float)
        for task in self._graph.tasks:
            if task.load == COMPUTE and task.where[1] == self._last.where[1]:
                by_rank[task.where[0]] += task.end - task.start
        return max(by_rank.values())

    def hidden(self) -> float:
        """How long one step's late all-gathers run beside compute, on the rank that does most."""
        if not self._graph.late_gathers:
            return 0.0
        first, *_ = gathers = list(self._graph.late_gathers[-2].values())
        assert first.cause is not None  # its start-up
        start, end = first.cause.start, gathers[-1].end
        by_rank: defaultdict[int, float] = defaultdict(float)
        for task in self._graph.tasks:
            if task.load == COMPUTE:
                by_rank[task.where[0]] += max(0.0, min(task.end, end) - max(task.start, start))
        return max(by_rank.values())

    def events(self) -> Iterator[Event]:
        """The timeline of one rank of each class."""
        idle_since: dict[int, float] = {}
        for task in self._graph.tasks:
            rank, step = task.where
            if task.load == COMPUTE:
                since = idle_since.get(rank, 0.0)
                if task.start > since + NEGLIGIBLE:
                    yield Event("wait", COMPUTE_TRACK, since, task.start, step, rank)
                idle_since[rank] = task.end
            if task.load in (COMPUTE, LOADING) and task.work > NEGLIGIBLE:
                track = COMPUTE_TRACK if task.load == COMPUTE else task.kind
                yield Event(task.kind, track, task.start, task.end, step, rank, task.name)
        for rank in idle_since:
            yield from self._collective_events(rank)

    def _collective_events(self, rank: int) -> Iterator[Event]:
        for number, share, transfer in self._graph.collectives:
            assert transfer.cause is not None  # its start-up
            when = transfer.cause.start, transfer.end, transfer.where[1]
            if number is None:
                yield Event(transfer.name, lane_track(0), *when, rank, "norms")
                continue
            group = self._plan.groups[number]
            details: dict[str, str | int] = {
                "bytes": round(group.bytes(self._workload.buckets) * share),
                "algorithm": self._groups[number].cost.algorithm,
                "buckets": len(group.buckets),
            }
            track = lane_track(group.lane)
            yield Event(transfer.name, track, *when, rank, f"group {number}", details)
