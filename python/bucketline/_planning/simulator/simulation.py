"""The task graph of several training steps, which both the planners and `simulate` run.

    read -> copy -> forward ... -> backward ... -> start-up -> transfer -> update

Every collective waits for the slowest rank, so that is the only one in the graph. It fetches its
next batch while it computes on this one. Where groups are deferred, a small all-reduce of the norms
comes before the update, and their late all-gathers follow it. Each such group is updated within the
next forward pass, once it has arrived.
"""

from collections import defaultdict
from collections.abc import Iterator

from bucketline._planning.model.costs import Cost, Costs
from bucketline._planning.model.halves import halves_of
from bucketline._planning.model.hosts import EQUAL_HOSTS, Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.timeline import COMPUTE_TRACK, Event, lane_track
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.tasks import COMPUTE, LOADING, STARTUP, TRANSFER, Task, run

# Where a step depends on those before it, its time is taken over the last two of so many.
PIPELINED_STEPS = 6
_STEPS_SHOWN = 3
NEGLIGIBLE = 1e-12


class Simulation:
    """`step` is the time of a step, and `last` the task that ends one.

    Without `by_layer`, the layers between two groups are one task, and times are the same.
    A caller that tries many plans passes their `costs`.
    """

    def __init__(
        self,
        workload: Workload,
        network: Network,
        plan: Plan,
        hosts: Hosts = EQUAL_HOSTS,
        *,
        by_layer: bool = False,
        costs: Costs | None = None,
    ) -> None:
        self._workload = workload = workload.slowed(hosts.slowest(network.ranks))
        self._network, self._plan, self._hosts, self._by_layer = network, plan, hosts, by_layer
        costs = costs or Costs(network, None, plan.compression, workload.buckets)
        self._costs = [costs.of(each.buckets, each.algorithm) for each in plan.groups]
        turns = sorted((each.turn, at) for at, each in enumerate(plan.groups) if each.deferred)
        self._deferred = {at: halves_of(plan.groups[at], workload, costs) for _, at in turns}

        # The latest task of the training thread, the latest to take a batch, and each lane's.
        origin = self._thread = self._batch_taken = Task("origin", COMPUTE_TRACK, 0)
        self._lanes: dict[int, Task] = {}
        # By step: each lane's last transfer, the end of the step, and each group's late all-gather.
        self._arrivals: list[list[Task]] = []
        self._ends: list[Task] = []
        self.late_gathers: list[dict[int, Task]] = []

        # Prefetching also carries one step's state into the next.
        is_pipelined = plan.staleness or hosts.read or hosts.copy
        # The first forward pass has no all-gathers to wait for.
        steps = PIPELINED_STEPS if is_pipelined else 2 if self._deferred else 1
        for step in range(max(steps, _STEPS_SHOWN * by_layer)):
            self._step = step
            self._load()
            self._forward()
            self._backward()
            self._update()
        self.tasks = run(origin, network.contention)
        self.step, self.last = self._pace(timed=2 if is_pipelined else 1)

    def events(self) -> Iterator[Event]:
        idle_since = 0.0
        for task in self.tasks:
            if task.load == COMPUTE:
                if task.start > idle_since + NEGLIGIBLE:
                    yield Event("wait", task.track, idle_since, task.start, task.step)
                idle_since = task.end
            if task.load == TRANSFER or (task.load != STARTUP and task.work > NEGLIGIBLE):
                start = task.cause.start if task.cause and task.load == TRANSFER else task.start
                when = start, task.end, task.step
                yield Event(task.kind, task.track, *when, name=task.name, details=task.details)

    def _pace(self, timed: int) -> tuple[float, Task]:
        ends = [0.0, *(task.end for task in self._ends)]
        computing = (ends[-1] - ends[-1 - timed]) / timed
        if not self._plan.staleness:
            return computing, self._ends[-1]
        # Lanes that are just too slow take many steps to hold compute back, but show it at once.
        arrivals = [max(tails, key=lambda task: task.end) for tails in self._arrivals[:-1]]
        by_lane: defaultdict[int, float] = defaultdict(float)
        for group, cost in zip(self._plan.groups, self._costs, strict=True):
            by_lane[group.lane] += cost.total
        on_link = sum(cost.transfer for cost in self._costs) * self._network.contention.link_share
        sending = max((arrivals[-1].end - arrivals[-3].end) / 2, on_link, *by_lane.values())
        if sending > computing + NEGLIGIBLE:
            return sending, arrivals[-1]
        return computing, self._ends[-1]

    def _compute(self, kind: str, seconds: float, name: str = "", *awaited: Task) -> None:
        task = Task(kind, COMPUTE_TRACK, self._step, name, work=max(0.0, seconds))
        self._thread = task.after([self._thread, *awaited])

    def _send(self, kind: str, cost: Cost, number: int | None, share: float = 1.0) -> Task:
        """Queues a collective of group `number`, or of the norms. Returns its transfer."""
        lane, name = 0, "norms"
        details: dict[str, str | int] | None = None
        if number is not None:
            group = self._plan.groups[number]
            lane, name = group.lane, f"group {number}"
            size = round(group.bytes(self._workload.buckets) * share)
            details = {"bytes": size, "algorithm": cost.algorithm, "buckets": len(group.buckets)}
        event = kind, lane_track(lane), self._step, name, details
        startup = Task(*event, STARTUP, cost.startup)
        startup.after([self._thread, self._lanes.get(lane, self._thread)])
        self._lanes[lane] = Task(*event, TRANSFER, cost.transfer).after([startup])
        return self._lanes[lane]

    def _load(self) -> None:
        hosts, task = self._hosts, self._batch_taken
        if hosts.read or hosts.copy:
            for kind, seconds in ("read", hosts.reading(self._network.ranks)), ("copy", hosts.copy):
                task = Task(kind, kind, self._step, load=LOADING, work=seconds).after([task])
            self._compute("forward", 0.0, "", task)
            self._batch_taken = self._thread

    def _forward(self) -> None:
        workload, now, end = self._workload, 0.0, 0.0
        layers = workload.forward_by_bucket if self._by_layer else ()
        pieces = [(workload.forward - sum(layers), "")]
        pieces += [(layers[at], workload.buckets[at].name) for at in reversed(range(len(layers)))]
        waiting = list(self._deferred.items()) if self._step else []
        waiting.sort(key=lambda item: item[1].needed)
        for seconds, name in pieces:
            end += seconds
            while waiting and waiting[0][1].needed <= end + NEGLIGIBLE:
                number, halves = waiting.pop(0)
                self._compute("forward", halves.needed - now, name)
                updating = halves.update + halves.bookkeeping
                arrival = self.late_gathers[-1][number]
                self._compute("update", updating, f"update group {number}", arrival)
                now = halves.needed
            self._compute("forward", end - now, name)
            now = end
        if workload.accumulation:
            self._compute("accumulation", workload.accumulation)

    def _backward(self) -> None:
        buckets, network = self._workload.buckets, self._network
        first, now = 0, 0.0
        for number, group in enumerate(self._plan.groups):
            last = group.buckets[-1]
            for bucket in buckets[first if self._by_layer else last : last + 1]:
                self._compute("backward", bucket.ready - now, bucket.name)
                now = bucket.ready
            first = last + 1
            self._thread.work += network.submit
            if self._plan.staleness:
                self._thread.work += network.copy_per_byte * group.bytes(buckets)
            if (halves := self._deferred.get(number)) is None:
                self._send("all-reduce", self._costs[number], number)
                continue
            self._send("reduce-scatter", halves.scatter, number)
            if halves.early:
                self._thread.work += network.submit
                self._send("all-gather", halves.early, number, 1 - group.deferred)

    def _update(self) -> None:
        rest, network, deferred = self._workload.rest, self._network, self._deferred
        other = max(0.0, rest - (self._workload.update or rest))
        update = rest - other
        if deferred:
            reading = sum(halves.norms for halves in deferred.values())
            self._compute("update", reading, "norms", self._lanes[0])
            self._send("all-reduce", Cost("", network.exchange, 0.0), None)
            update += sum(network.submit - halves.update for halves in deferred.values())
        self._arrivals.append(list(self._lanes.values()))
        self.late_gathers.append({})
        for number, halves in deferred.items():
            share = self._plan.groups[number].deferred
            self.late_gathers[-1][number] = self._send("all-gather", halves.late, number, share)
        awaited = self._step - self._plan.staleness
        self._compute("update", update, "", *(self._arrivals[awaited] if awaited >= 0 else ()))
        self._compute("other", other)
        self._ends.append(self._thread)
