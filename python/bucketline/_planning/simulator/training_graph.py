"""The task graph of several training steps, which both the planners and the simulator run.

    read -> copy -> forward ... -> backward ... -> (every rank) start-up -> transfer -> update

A rank fetches its next batch while it computes on this one. Where groups are deferred, a small
all-reduce of the norms comes before the update, and their late all-gathers follow it. Each such
group is updated within the next forward pass, once it has arrived.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from bucketline._planning.model.costs import Cost, CostedGroup
from bucketline._planning.model.hosts import EQUAL_HOSTS, Hosts, RankClass
from bucketline._planning.model.network import Network
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator import tasks
from bucketline._planning.simulator.tasks import COMPUTE, LOADING, STARTUP, TRANSFER, Task

# Where a step depends on those before it, its time is taken over the last of several.
PIPELINED_STEPS = 6
_STEPS_TIMED = 2
NEGLIGIBLE = 1e-12
_end = attrgetter("end")


class Pace(NamedTuple):
    step: float
    last: Task  # the end of the chain of tasks that sets it


class Collective(NamedTuple):
    number: int | None  # the group's, or None for the norms
    share: float  # of the group's bytes
    transfer: Task  # its name is the collective's, and its cause is the start-up


class TrainingGraph:
    """With `by_layer` false, the layers between two groups are one task. Times are the same."""

    def __init__(
        self,
        workload: Workload,
        network: Network,
        groups: Sequence[CostedGroup],
        staleness: int,
        hosts: Hosts = EQUAL_HOSTS,
        by_layer: bool = False,
    ) -> None:
        self._workload, self._network, self._groups = workload, network, groups
        self._staleness, self._hosts, self._by_layer = staleness, hosts, by_layer
        self._ranks = hosts.classes(network.ranks)
        self._origin = Task("origin", COMPUTE, 0.0, (0, 0))
        self._batches_taken = [self._origin] * len(self._ranks)
        self._disks: defaultdict[int, tasks.Resource] = defaultdict(tasks.Resource)
        # By step: the update of each class of ranks, and the transfer of each group.
        self.updates: list[list[Task]] = []
        self.transfers: list[list[Task]] = []
        self._lane_tails: list[dict[int, Task]] = []
        self.tasks: list[Task] = []
        self._deferred = {number: each.halves for number, each in enumerate(groups) if each.halves}
        # By step, and then by group in the order of turns.
        self.late_gathers: list[dict[int, Task]] = []
        self.collectives: list[Collective] = []  # kept only `by_layer`

    def run(self, at_least: int = 1) -> Pace:
        """Builds and runs as many steps as it takes to tell their pace."""
        # Prefetching also carries one step's state into the next.
        is_pipelined = self._staleness or self._hosts.read or self._hosts.copy
        # The first forward pass has no all-gathers to wait for.
        steps = PIPELINED_STEPS if is_pipelined else 2 if self._deferred else 1
        for step in range(max(at_least, steps)):
            self._add_step(step)
        self.tasks = tasks.run(self._origin, self._network.contention)
        if self._deferred and not is_pipelined:
            return _pace(self.updates, 1)
        if not is_pipelined:
            return Pace(max(map(_end, self.updates[0])), _latest(self.updates[-1]))
        computing = _pace(self.updates)
        if not self._staleness:
            return computing
        # Lanes that are just too slow take many steps to hold compute back, but show it at once.
        sending = _pace(self.transfers[:-1])
        sending = Pace(max(sending.step, self._least_sending()), sending.last)
        return sending if sending.step > computing.step + NEGLIGIBLE else computing

    def _least_sending(self) -> float:
        """What one step asks of the busiest lane, or of the link."""
        by_lane: defaultdict[int, float] = defaultdict(float)
        for group in self._groups:
            by_lane[group.lane] += group.cost.total
        transfers = sum(group.cost.transfer for group in self._groups)
        return max(*by_lane.values(), transfers * self._network.contention.link_share)

    def _add_step(self, step: int) -> None:
        submits = []
        for number, rank in enumerate(self._ranks):
            submits.append(self._backward(rank, self._forward(number, rank, step)))
        self._all_reduce(submits, step)
        if self._deferred:
            self._end_deferring_step([own[-1] for own in submits], step)
            return
        awaited = step - self._staleness
        updates = []
        for rank, own in zip(self._ranks, submits, strict=True):
            arrivals = self._lane_tails[awaited].values() if awaited >= 0 else ()
            updates.append(self._rest(rank, own[-1], arrivals))
        self.updates.append(updates)

    def _rest(
        self, rank: RankClass, task: Task, arrivals: Iterable[Task], change: float = 0.0
    ) -> Task:
        """What follows the gradients' arrival, with an update that is longer by `change`."""
        rest = self._workload.rest
        other = max(0.0, rest - (self._workload.update or rest))
        update = max(0.0, (rest - other) * rank.slowdown + change)
        task = task.then("update", COMPUTE, update)
        for arrival in arrivals:
            task.wait_for(arrival)
        return task.then("other", COMPUTE, other * rank.slowdown) if other else task

    def _end_deferring_step(self, backward_ends: list[Task], step: int) -> None:
        deferred, network, tails = self._deferred, self._network, self._lane_tails[-1]
        reading = sum(halves.norms for halves in deferred.values())
        norms = []
        for rank, end in zip(self._ranks, backward_ends, strict=True):
            norms.append(end.then("update", COMPUTE, reading * rank.slowdown))
            norms[-1].name = "norms"
            norms[-1].wait_for(tails[0])
        shared = self._collective("all-reduce", Cost("", network.exchange, 0.0), norms, step)
        tails[0], gathers = shared, {}
        for number in sorted(deferred, key=lambda number: deferred[number].turn):
            late, share = deferred[number].late, deferred[number].share
            gathers[number] = self._collective("all-gather", late, [tails[0]], step, number, share)
            tails[0] = gathers[number]
        self.late_gathers.append(gathers)

        postponed = sum(halves.update for halves in deferred.values())
        updates = []
        for rank, task in zip(self._ranks, norms, strict=True):
            change = len(deferred) * network.submit - postponed * rank.slowdown
            updates.append(self._rest(rank, task, [shared], change))
        self.updates.append(updates)

    def _forward(self, number: int, rank: RankClass, step: int) -> Task:
        hosts, where = self._hosts, (rank.rank, step)
        before = self.updates[-1][number] if step else self._origin
        if hosts.read or hosts.copy:
            reading, disk = hosts.read * rank.on_host, self._disks[rank.host]
            read = Task("read", LOADING, reading, where, resource=disk)
            read.wait_for(self._batches_taken[number])
            taken = read.then("copy", LOADING, hosts.copy).then("forward", COMPUTE, 0.0)
            taken.wait_for(before)
            before = self._batches_taken[number] = taken
        task = before
        for seconds, name, group in self._forward_pieces(has_updates=step > 0):
            kind = "forward" if group is None else "update"
            task, before = Task(kind, COMPUTE, seconds * rank.slowdown, where, name=name), task
            task.wait_for(before)
            if group is not None:
                task.wait_for(self.late_gathers[-1][group])
        if accumulation := self._workload.accumulation:
            return task.then("accumulation", COMPUTE, accumulation * rank.slowdown)
        return task

    def _forward_pieces(self, has_updates: bool) -> Iterator[tuple[float, str, int | None]]:
        """Each has its seconds, its name and, if it is an update, the number of its group."""
        workload = self._workload
        layers = workload.forward_by_bucket if self._by_layer else ()
        pieces = [(max(0.0, workload.forward - sum(layers)), "")]
        pieces += [(layers[at], workload.buckets[at].name) for at in reversed(range(len(layers)))]
        waiting = list(self._deferred.items()) if has_updates else []
        waiting.sort(key=lambda item: (item[1].needed, item[1].turn), reverse=True)
        now = end = 0.0
        for seconds, name in pieces:
            end += seconds
            while waiting and waiting[-1][1].needed <= end + NEGLIGIBLE:
                number, halves = waiting.pop()
                yield max(0.0, halves.needed - now), name, None
                yield halves.update + halves.bookkeeping, f"update group {number}", number
                now = halves.needed
            yield max(0.0, end - now), name, None
            now = end

    def _backward(self, rank: RankClass, task: Task) -> list[Task]:
        """Returns, for each group, the task that hands it to its lane."""
        buckets, submit = self._workload.buckets, self._network.submit
        submits, first, done = [], 0, 0.0
        for group in self._groups:
            if self._by_layer:
                for bucket in buckets[first : group.buckets[-1] + 1]:
                    task = task.then("backward", COMPUTE, (bucket.ready - done) * rank.slowdown)
                    task.name, done = bucket.name, bucket.ready
                first = group.buckets[-1] + 1
            else:
                task = task.then("backward", COMPUTE, (group.ready - done) * rank.slowdown)
                done = group.ready
            task.work += submit * 2 if group.halves and group.halves.early else submit
            if copy := self._staleness * self._network.copy_per_byte:
                task.work += copy * sum(buckets[index].bytes for index in group.buckets)
            submits.append(task)
        return submits

    def _all_reduce(self, submits: list[list[Task]], step: int) -> None:
        tails = dict(self._lane_tails[-1]) if step else {}
        transfers = []
        for number, group in enumerate(self._groups):
            after, halves = [of_rank[number] for of_rank in submits], group.halves
            if group.lane in tails:
                after.append(tails[group.lane])
            if halves is None:
                last = self._collective("all-reduce", group.cost, after, step, number)
            else:
                last = self._collective("reduce-scatter", halves.scatter, after, step, number)
                if early := halves.early:
                    share = 1 - halves.share
                    last = self._collective("all-gather", early, [last], step, number, share)
            tails[group.lane] = last
            transfers.append(last)
        self._lane_tails.append(tails)
        self.transfers.append(transfers)

    def _collective(
        self,
        name: str,
        cost: Cost,
        after: list[Task],
        step: int,
        number: int | None = None,
        share: float = 1.0,
    ) -> Task:
        """Returns its transfer."""
        startup = Task("start-up", STARTUP, cost.startup, (0, step), len(after))
        for earlier in after:
            earlier.successors.append(startup)
        transfer = startup.then("transfer", TRANSFER, cost.transfer)
        startup.name = transfer.name = name
        if self._by_layer:
            self.collectives.append(Collective(number, share, transfer))
        return transfer


def _pace(steps: list[list[Task]], timed: int = _STEPS_TIMED) -> Pace:
    earlier, last = _latest(steps[-1 - timed]), _latest(steps[-1])
    return Pace((last.end - earlier.end) / timed, last)


def _latest(candidates: list[Task]) -> Task:
    return max(reversed(candidates), key=_end)
