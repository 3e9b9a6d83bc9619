"""Runs a graph of tasks that wait for each other and slow each other down."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bucketline._planning.model.network import Interference

# What a running task competes for. Tasks of one load all run at the same speed.
COMPUTE, STARTUP, TRANSFER, LOADING = range(4)


@dataclass(eq=False, slots=True)
class Task:
    """`work` seconds of a `load`. The first five fields are those of its event in a timeline."""

    kind: str
    track: str
    step: int
    name: str = ""
    details: Mapping[str, str | int] | None = None
    load: int = COMPUTE
    work: float = 0.0
    blockers: int = 0
    successors: list["Task"] = field(default_factory=list)
    # Running fills in these. The end of `cause` let this task start.
    start: float = 0.0
    end: float = 0.0
    cause: "Task | None" = None

    def after(self, earlier: Iterable["Task"]) -> "Task":
        for each in earlier:
            each.successors.append(self)
            self.blockers += 1
        return self


def run(origin: Task, interference: Interference) -> list[Task]:
    """Runs all that follows from `origin`, and returns the tasks in the order they ended."""
    work_left, ended, now = {origin: 0.0}, [], 0.0
    while work_left:
        loads = [task.load for task in work_left]
        running = COMPUTE in loads, loads.count(STARTUP), loads.count(TRANSFER)
        slowdowns = (*interference.slowdowns(*running), 1.0)
        first = min(work_left, key=lambda task: work_left[task] * slowdowns[task.load])
        elapsed = max(0.0, work_left.pop(first)) * slowdowns[first.load]
        for task in work_left:
            work_left[task] -= elapsed / slowdowns[task.load]
        now = first.end = now + elapsed
        ended.append(first)
        for task in first.successors:
            task.blockers -= 1
            if not task.blockers:
                task.start, task.cause, work_left[task] = now, first, task.work
        first.successors.clear()  # with `cause` they would form cycles
    return ended
