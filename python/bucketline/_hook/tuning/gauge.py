"""Measures a running job for the tuner. All ranks get the same figures."""

import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from bucketline._comm.packing import packed_bytes
from bucketline._hook.control import Control
from bucketline._hook.ddp.layout import Contents
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.record.clock import Clock
from bucketline._hook.record.common_clock import CommonClock
from bucketline._hook.record.phases import shares
from bucketline._hook.record.recorder import Pass, Recorder, StepRecord
from bucketline._hook.record.stragglers import Stragglers
from bucketline._hook.settings import Settings
from bucketline._hook.tuning.contention import backward_seconds, losses
from bucketline._hook.tuning.probe import probe, warm_up
from bucketline._planning import Bucket, Network, Workload

_LARGEST_SLOWDOWN = 4.0
# Below this share of compute, no codec could gain enough to be suggested.
_NEGLIGIBLE_SENDING = 0.05
# Below this share of the backward pass, the overlap's effect on it is lost in the noise.
_LEAST_OVERLAP = 0.02
# The first waits for the last rank, and the third tells when rank 0 ran the second.
_MESSAGES_TO_SET_THE_CLOCK = 3


class JobGauge:
    """The tuner's `Gauge`, from the recorded steps and the ranks' control messages."""

    def __init__(
        self, control: Control, recorder: Recorder, settings: Settings, module: DdpModule
    ) -> None:
        self._control = control
        self._recorder = recorder
        self._settings = settings
        self._module = module
        self._alone: list[StepRecord] = []  # steps in which sending and compute took turns
        self._packed: dict[str, int] = {}  # by name, since the workload was last timed
        self.ranks = control.context.world_size
        self.hosts = control.context.hosts
        rank, locations = control.context.rank, control.context.locations
        self.stragglers = Stragglers(rank, [each.hostname for each in locations])
        self.common_clock = CommonClock(rank)
        for _ in range(_MESSAGES_TO_SET_THE_CLOCK):
            self._ask([])()

    @property
    def sees_the_wire(self) -> bool:
        """Whether gradients leave a host only through our own channels, and not through NCCL."""
        return not self._module.is_on_gpu

    def weigh(self, contents: Contents, buffer: torch.Tensor) -> None:
        """Notes how well a bucket packs, once for each profile. It must not have been sent yet."""
        if contents.names[0] not in self._packed and self._may_pack:
            sizes = map(packed_bytes, contents.slices(buffer))
            self._packed.update(zip(contents.names, sizes, strict=True))

    @property
    def _may_pack(self) -> bool:
        return self.sees_the_wire and self._settings.lossless is not False

    def open_lanes(self, lanes: int) -> int:
        """Returns how many a plan may use. On a GPU lane 0 takes its memory now, while it can."""
        context, settings = self._control.context, self._settings
        if not self._module.is_on_gpu:
            return lanes
        gradient_bytes = sum(each.nbytes for each in self._module.dense)
        warm_up(context, self._module.device, gradient_bytes, settings)
        granted = int(
            self._control.combine([lanes if context.gpu.orders_launches else 1], "min")[0]
        )
        if granted < lanes:
            logging.getLogger("bucketline").warning(
                "the plan keeps to one lane, since several could deadlock unless all ranks start "
                "with NCCL_LAUNCH_ORDER_IMPLICIT=1"
            )
        return granted

    def time_workload(self, workload: Workload, steps: int) -> Workload | None:
        """The step as the slowest rank runs it.

        Moments count from the end of the last wait, which all ranks leave together. A rank that
        has joined has no steps, and is left out.
        """
        self._alone, count = self._recorder.timed(steps), len(workload.buckets)
        clock = self._recorder.clock
        whole = [step for step in self._alone if len(step.ready) == count]
        rows = [_moments(clock, step) for step in whole]
        own = [statistics.median(column) for column in zip(*rows, strict=True)]
        update, *moments = self._ask_about_steps(own or [0.0] * (4 + count), self._alone, steps)()
        if moments[-1] <= 0:
            return None
        # Moments marked on different streams of a GPU need not be in order.
        rest, forward_end, backward_start, *ready = itertools.accumulate(moments, max)
        buckets = tuple(
            dataclasses.replace(
                self._with_own_figures(bucket, at, whole), ready=end - backward_start
            )
            for at, (bucket, end) in enumerate(zip(workload.buckets, ready, strict=True))
        )
        timed = Workload(
            workload.model,
            buckets,
            forward=forward_end - rest,
            rest=rest,
            update=min(update, rest),
            accumulation=backward_start - forward_end,
        )
        return self._with_first_uses(timed) if self._settings.overlap_forward else timed

    def _with_own_figures(self, bucket: Bucket, index: int, steps: Sequence[StepRecord]) -> Bucket:
        """Of its parameters, on this rank. Their times tell what smaller buckets would gain."""
        seconds, parameters = self._recorder.clock.seconds, []
        for each in bucket.parameters:
            key = id(self._module.parameters[each.name])
            times = [
                max(0.0, seconds(step.ready_by_parameter[key], step.ready[index]))
                for step in steps
                if key in step.ready_by_parameter
            ]
            early = statistics.median(times) if times else None
            packed = self._packed.pop(each.name, None)
            parameters.append(dataclasses.replace(each, early=early, packed=packed))
        return dataclasses.replace(bucket, parameters=tuple(parameters))

    def _with_first_uses(self, workload: Workload) -> Workload:
        """A bucket is needed when the first rank needs it, and may wait only if all agree."""
        seconds, parameters = self._recorder.clock.seconds, self._module.parameters
        keys = [
            [id(parameters[each.name]) for each in bucket.parameters] for bucket in workload.buckets
        ]
        rows = [_first_uses(self._recorder.clock, step, keys) for step in self._alone]
        # A step in which a bucket could not wait counts only if most are so.
        own = [statistics.median_low(column) for column in zip(*rows, strict=True)]
        steps = [step.deferral.optimizer_steps for step in self._alone]
        update = statistics.median([sum(itertools.starmap(seconds, each)) for each in steps] or [0])
        *moments, least = self._control.combine([*(own or [math.inf] * len(keys)), -update], "min")
        buckets = tuple(
            dataclasses.replace(
                bucket, needed=min(moment, workload.forward) if moment >= 0 else None
            )
            for bucket, moment in zip(workload.buckets, moments, strict=True)
        )
        return dataclasses.replace(workload, buckets=buckets, update=min(-least, workload.rest))

    def time_network(self, workload: Workload, second_lane_from: float) -> Network:
        is_apart = self._settings.sends_parameters_apart
        network = probe(
            self._control,
            self._module.device,
            gradient_bytes=workload.bytes,
            tensors=sum(len(bucket.parameters) if is_apart else 1 for bucket in workload.buckets),
            only_algorithm=self._settings.only_algorithm(self.hosts),
            compression=self._settings.compression,
            error_feedback=self._settings.error_feedback,
            second_lane_from=second_lane_from,
            codecs_from=workload.compute * _NEGLIGIBLE_SENDING,
            tries_another=self._settings.forgoes_other_algorithms,
        )
        return dataclasses.replace(network, packs=self._may_pack and len(set(self.hosts)) > 1)

    def has_spare_core(self) -> bool:
        """Whether the training threads of all ranks leave half a core free in backward."""
        if (cores := self._control.context.shared_cores) is None:
            return True
        shares = [
            step.processor / backward_seconds(step)
            for step in self._alone
            if backward_seconds(step) > 0
        ]
        (busy,) = self._control.combine([statistics.median(shares or [0.0])], "sum")
        return busy <= max(cores - 0.5, cores / 2)

    def slowdowns(self, steps: int, sending: float) -> tuple[float, float]:
        """The all-reduces of these steps need `sending` seconds on their own.

        The user's steps are the only fair test: whether they need the processor cannot be told
        from outside.
        """
        beside = [step for step in self._recorder.timed(steps) if not step.staleness]
        own = losses(self._alone, beside, sending) if self._alone and beside else [0.0] * 4
        backward, overlap, compute_lost, sending_lost = self._control.combine(own, "sum")
        if overlap <= _LEAST_OVERLAP * backward:
            return 1.0, 1.0

        def slowdown(lost: float) -> float:
            return max(1.0, overlap / max(overlap - lost, overlap / _LARGEST_SLOWDOWN))

        return slowdown(compute_lost), slowdown(sending_lost)

    def ask_for_typical_step(self, steps: int) -> Callable[[], Sequence[float]]:
        # A GPU has yet to run the latest steps, and waiting for them would leave it idle.
        clock = self._recorder.clock
        ended = [step for step in self._recorder.timed(steps) if clock.has_reached(step.end)]
        return self._ask_about_steps(self._recorder.typical(ended), ended, steps)

    def from_rank_0(self, make: Callable[[], str]) -> str:
        return self._control.from_rank_0(make() if self._control.context.rank == 0 else "")

    def _ask_about_steps(
        self, values: Sequence[float], timed: Sequence[StepRecord], count: int
    ) -> Callable[[], list[float]]:
        """As `_ask`. Each rank's times ride along, for those of the last `count` steps."""
        clock, last = self._recorder.clock, self._recorder.steps[-1]
        numbers = range(last.number + 1 - count, last.number + 1)
        own = {step.number: shares(clock, step) for step in timed if step.number in numbers}
        answer = self._ask([*values, *self.stragglers.figures(own, numbers)])

        def result() -> list[float]:
            largest = answer()
            self.stragglers.observe(largest[len(values) :], numbers, is_stale=bool(last.staleness))
            return largest[: len(values)]

        return result

    def _ask(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """The result gives the largest of each value. Every such message keeps the clock set."""
        poll = self._control.poll([*values, *self.common_clock.stamp()], "max")

        def result() -> list[float]:
            largest = poll.result()
            if times := self._control.context.times_of(poll.work):
                self.common_clock.observe(largest[len(values) :], times)
            return largest[: len(values)]

        return result


def _moments(clock: Clock, step: StepRecord) -> list[float]:
    """The ends of the update, of the rest and of the first forward pass, then those of backward."""
    first = step.passes[0] if step.passes else Pass(step.start, step.start)
    marks = [step.updated or step.start, first.start, first.turn, step.backward_start, *step.ready]
    # What autograd does after the last bucket counts towards the rest of the step.
    tail = max(0.0, clock.seconds(marks[-1], step.backward_end))
    update, *others = (tail + max(0.0, clock.seconds(step.start, mark)) for mark in marks)
    return [0.0 if step.updated is None else update, *others]


def _first_uses(clock: Clock, step: StepRecord, keys: Sequence[Sequence[int]]) -> list[float]:
    """For each bucket's parameters, by id. It is negative if one of them cannot be deferred."""
    if step.deferral.first_forward is None:
        return [-1.0] * len(keys)
    start, _, marks = step.deferral.first_forward
    return [
        min(max(0.0, clock.seconds(start, marks[key])) if key in marks else -1.0 for key in bucket)
        for bucket in keys
    ]
