"""A bounded record of the latest steps."""

import collections
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bucketline._hook.record.clock import Clock, Mark
from bucketline._planning import Group, Plan

_KEPT_STEPS = 100


class Transfer(NamedTuple):
    group: Group
    bytes: int  # before compression
    times: tuple[float, float] | None  # its start and end; known on the host only
    half: str = "both"  # of an all-reduce: "first" is its reduce-scatter, "second" its all-gather


class LateUpdate(NamedTuple):
    """The wait for a deferred group of the step before, and then its update."""

    start: Mark
    arrival: Mark
    end: Mark


class ForcedWait(NamedTuple):
    cause: str
    place: str  # in the user's code
    reach: float  # the share of the deferred bytes that had to arrive


class WatchedForward(NamedTuple):
    start: Mark
    end: Mark
    first_uses: dict[int, Mark]  # by id, of the parameters that can be deferred


@dataclass(slots=True)
class Deferral:
    """What happened before a step's backward pass, with `overlap_forward`."""

    late_updates: list[LateUpdate] = field(default_factory=list)
    forced_waits: list[ForcedWait] = field(default_factory=list)
    optimizer_steps: list[tuple[Mark, Mark]] = field(default_factory=list)
    first_forward: WatchedForward | None = None  # while profiling


@dataclass(eq=False, slots=True)
class StepRecord:
    """From the end of one wait for the gradients to the end of the next."""

    number: int
    start: Mark  # None if the step is not to be timed: the first, or one on a rank that has joined
    forward: tuple[Mark, Mark] | None  # the last forward pass, if DDP was called as a module
    deferral: Deferral = field(default_factory=Deferral)
    staleness: int = 0
    plan: Plan | None = None
    ready: list[Mark] = field(default_factory=list)  # by bucket, while profiling
    backward_end: Mark = None
    end: Mark = None
    submitting: float = 0.0  # the training thread's time in starting all-reduces
    processor: float = 0.0  # that thread's processor time in backward, on the host
    collectives: int = 0
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def backward_start(self) -> Mark:
        return self.forward[1] if self.forward else self.start


class Recorder:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.steps: collections.deque[StepRecord] = collections.deque(maxlen=_KEPT_STEPS)
        self._start: Mark = None
        self._forward_start: Mark = None
        self._forward: tuple[Mark, Mark] | None = None
        self._processor_at_forward_end = 0.0
        self.deferral = Deferral()  # of the coming step

    def begin_forward(self) -> None:
        self._forward_start = self.clock.now()

    def end_forward(self) -> None:
        if self._forward_start is not None:
            self._forward = (self._forward_start, self.clock.now())
            self._processor_at_forward_end = time.thread_time()

    def begin_step(self, number: int, *, is_timed: bool) -> StepRecord:
        step = StepRecord(number, self._start if is_timed else None, self._forward, self.deferral)
        self.deferral = Deferral()
        self._start = self._forward_start = self._forward = None
        return step

    def end_backward(self, step: StepRecord) -> None:
        step.backward_end = self.clock.now()
        if step.forward is not None:
            step.processor = time.thread_time() - self._processor_at_forward_end

    def end_step(self, step: StepRecord) -> None:
        step.end = self._start = self.clock.now()
        self.steps.append(step)

    def await_last_step(self) -> None:
        """Blocks until the device has the last step's gradients."""
        if self.steps:
            self.clock.reach(self.steps[-1].end)

    def longest_step(self) -> float:
        """Of the last few."""
        return max((self.clock.seconds(step.start, step.end) for step in self.timed(5)), default=0)

    def skip_pause(self) -> None:
        """Keeps the time since the last step, spent on planning, out of the next."""
        self._start = self.clock.now()

    def timed(self, count: int) -> list[StepRecord]:
        """Those of the last `count` steps that were timed."""
        return [step for step in list(self.steps)[-count:] if step.start is not None]

    def under(self, plan: Plan) -> list[StepRecord]:
        """The latest unbroken run of steps that had this plan."""
        older = itertools.dropwhile(lambda step: step.plan is not plan, reversed(self.steps))
        return list(itertools.takewhile(lambda step: step.plan is plan, older))[::-1]

    def typical(self, steps: Sequence[StepRecord]) -> tuple[float, float]:
        """The median time of `steps` and of their waits, or zeros if none was timed.

        A pause for evaluation moves neither.
        """
        steps = [step for step in steps if step.start is not None]
        if not steps:
            return 0.0, 0.0
        seconds = self.clock.seconds
        return (
            statistics.median(seconds(step.start, step.end) for step in steps),
            statistics.median(
                seconds(step.backward_end, step.end) + self.late_wait(step) for step in steps
            ),
        )

    def late_wait(self, step: StepRecord) -> float:
        """How long it waited for the deferred groups of the step before."""
        updates = step.deferral.late_updates
        return sum(self.clock.seconds(each.start, each.arrival) for each in updates)
