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
_KEPT_PASSES = 128  # of one step


class CallRecord(NamedTuple):
    group: Group
    bytes: int  # before compression
    times: tuple[float, float] | None  # its start and end; known on the host only
    half: str = "both"  # of an all-reduce, or "reduce_scatter" or "all_gather"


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


@dataclass(slots=True)
class Pass:
    """A forward pass, and the backward pass that follows it."""

    start: Mark
    forward_end: Mark = None
    end: Mark = None  # known only where gradients accumulate


@dataclass(eq=False, slots=True)
class StepRecord:
    """From the end of one wait for the gradients to the end of the next."""

    number: int
    start: Mark  # None if the step is not to be timed: the first, or one on a rank that has joined
    updated: Mark  # the end of the optimizer's step for the gradients before, if one was seen
    passes: list[Pass]  # empty unless DDP was called as a module
    deferral: Deferral = field(default_factory=Deferral)
    staleness: int = 0
    plan: Plan | None = None
    ready: list[Mark] = field(default_factory=list)  # by bucket, while profiling
    ready_by_parameter: dict[int, Mark] = field(default_factory=dict)  # in coarse buckets, by id
    backward_end: Mark = None
    end: Mark = None
    submitting: float = 0.0  # the training thread's time in starting all-reduces
    processor: float = 0.0  # that thread's processor time in backward, while profiling
    collectives: int = 0
    wire_bytes: int = 0  # to other hosts
    unpacked_bytes: int = 0  # the same, without lossless coding
    calls: list[CallRecord] = field(default_factory=list)

    @property
    def backward_start(self) -> Mark:
        return self.passes[-1].forward_end if self.passes else self.start


class Recorder:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.steps: collections.deque[StepRecord] = collections.deque(maxlen=_KEPT_STEPS)
        self._start: Mark = None
        self._updated: Mark = None
        self._passes: list[Pass] = []
        self._ready_by_parameter: dict[int, Mark] = {}
        self._is_in_forward = self.is_profiling = False
        self._processor_at_forward_end = 0.0
        self._sent = (0, 0)
        self.deferral = Deferral()  # of the coming step
        self.optimizers: set[type] = set()
        # Whether a step has had several passes, or its backward pass inside forward.
        self.has_unusual_passes = False

    def end_update(self, optimizer: type) -> None:
        if self._start is not None and not self._passes:
            self._updated = self.clock.now()
            self.optimizers.add(optimizer)

    def begin_forward(self) -> None:
        passes = self._passes
        if passes and passes[-1].forward_end is None:
            passes.pop()  # that forward pass raised
        elif len(passes) == _KEPT_PASSES:
            merged = passes.pop()
            passes[-1].end = merged.end or merged.forward_end
        passes.append(Pass(self.clock.now()))
        self._is_in_forward = True

    def end_forward(self) -> None:
        self._is_in_forward = False
        self._mark_forward_end()

    def begin_backward(self) -> None:
        """If backward runs inside forward, as Lightning's can, the forward pass ends here."""
        if self._is_in_forward:
            self.has_unusual_passes = True
            since = self._passes[-1].end if self._passes else self._updated or self._start
            if since is not None:
                self._passes.append(Pass(since))
            self._mark_forward_end()

    def note_gradient(self, parameter_id: int) -> None:
        self._ready_by_parameter[parameter_id] = self.clock.now()

    def end_pass(self) -> None:
        if self._passes and self._passes[-1].forward_end is not None:
            self._passes[-1].end = self.clock.now()

    def _mark_forward_end(self) -> None:
        if self._passes and self._passes[-1].forward_end is None:
            self._passes[-1].forward_end = self.clock.now()
            # A system call, at which a busy machine often takes the core away.
            self._processor_at_forward_end = time.thread_time() if self.is_profiling else 0.0

    def begin_step(self, number: int, *, is_timed: bool) -> StepRecord:
        self.begin_backward()
        start = self._start if is_timed else None
        step = StepRecord(number, start, self._updated, self._passes, self.deferral)
        self.has_unusual_passes |= len(self._passes) > 1
        self._passes, self.deferral = [], Deferral()
        self._start = self._updated = None
        return step

    def end_backward(self, step: StepRecord) -> None:
        step.backward_end = self.clock.now()
        step.ready_by_parameter, self._ready_by_parameter = self._ready_by_parameter, {}
        if step.passes and self.is_profiling:
            step.processor = time.thread_time() - self._processor_at_forward_end

    def end_step(self, step: StepRecord, sent: tuple[int, int]) -> None:
        """`sent` is the total since the hook connected: on the wire, and before packing."""
        step.wire_bytes, step.unpacked_bytes = sent[0] - self._sent[0], sent[1] - self._sent[1]
        self._sent = sent
        step.end = self._start = self.clock.now()
        self.steps.append(step)

    def await_last_step(self) -> None:
        """Blocks until the device has the last step's gradients."""
        if self.steps:
            self.clock.reach(self.steps[-1].end)

    def longest_step(self) -> float:
        """Of the last five."""
        return max((self.clock.seconds(step.start, step.end) for step in self.timed(5)), default=0)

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
        """How long the step waited for the deferred groups of the step before."""
        updates = step.deferral.late_updates
        return sum(self.clock.seconds(each.start, each.arrival) for each in updates)
