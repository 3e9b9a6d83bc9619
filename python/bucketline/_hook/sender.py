"""Turns groups of buckets into all-reduces, and keeps their rounding errors."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from bucketline import _core, _text
from bucketline._comm.context import Context, Work, succeeds_by
from bucketline._hook.backward import Backward, Halved
from bucketline._hook.buffers import Residuals
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.ddp.layout import BucketLayout, Layout
from bucketline._hook.record.recorder import CallRecord, StepRecord
from bucketline._hook.settings import Settings
from bucketline._planning import Group

# Tensors, and with error feedback their rounding errors.
_Call = tuple[list[torch.Tensor], list[torch.Tensor]]


class _InFlight(NamedTuple):
    step: StepRecord
    group: Group
    half: str
    layout: Layout
    bytes: int
    work: Work


class Sender:
    """Starts all-reduces, and writes them into their step's record as they end.

    With error feedback, what compression rounds away in one step is added in the next.
    """

    def __init__(self, context: Context, settings: Settings) -> None:
        self._context = context
        self._settings = settings
        self._in_flight: list[_InFlight] = []
        self._errors = Residuals()
        self._error_scale = 1.0  # the loss scale that they are in
        self._sent_in_this_step: set[BucketLayout] = set()

    def send(self, backward: Backward, group: Group) -> None:
        """Starts to average the group's buffers."""
        backward.sent.update(group.buckets)
        layout = [backward.layout[index] for index in group.buckets]
        buffers = [backward.outgoing[index] for index in group.buckets]
        tensors, errors = self._pieces(layout, buffers), []
        if self._settings.error_feedback:
            self._sent_in_this_step.update(layout)
            errors = [*itertools.chain(*map(self._errors.pieces, layout, buffers))]
        calls = [(tensors, errors)]
        if self._settings.compression and self._settings.is_deterministic:
            # Which rank rounds an element depends on where it lies, so no plan may move it.
            calls = [([each], errors[at : at + 1]) for at, each in enumerate(tensors)]
        if backward.defers and group.deferred:
            self._reduce_scatter(backward, group, layout, calls)
            return
        for call in calls:
            self._start(
                backward.step, group, layout, *call, is_awaited_soon=backward.is_awaited_soon
            )

    def gather(self, backward: Backward, halved: Halved) -> list[Work]:
        """Starts the remaining all-gathers of a group that was reduce-scattered."""
        calls = halved.calls[halved.early :]
        return [
            self._start(backward.step, halved.group, (), each, half="all_gather") for each in calls
        ]

    def own_elements(self, halved: Halved) -> Iterator[tuple[int, int]]:
        """The ranges of the group's elements whose averages this rank has before the others."""
        passed, options = 0, (halved.group.algorithm, self._settings.compression)
        for tensors in halved.calls:
            for start, stop in self._context.own_elements(tensors, *options):
                yield passed + start, passed + stop
            passed += sum(map(torch.numel, tensors))

    @property
    def calls_in_flight(self) -> int:
        return len(self._in_flight)

    def wait_for_first(self, calls: int) -> None:
        """Waits for the oldest calls. On a GPU the current stream waits, and the host does not."""
        for step, group, half, _, size, work in self._in_flight[:calls]:
            work.wait()
            step.calls.append(CallRecord(group, size, self._context.times_of(work), half))
        del self._in_flight[:calls]

    def wait(self, *, except_for: StepRecord | None = None) -> None:
        """Waits for the calls in flight. `except_for` must be the latest step."""
        self.wait_for_first(sum(each.step is not except_for for each in self._in_flight))

    def end_step(self) -> None:
        self._sent_in_this_step.clear()

    def has_sent(self, step: StepRecord | None, deadline: float) -> bool:
        """Whether all of the step's all-reduces succeed by the deadline. It never raises."""
        return all(
            succeeds_by(each.work, deadline) for each in self._in_flight if each.step is step
        )

    def follow_scale(self, scale: float) -> None:
        if self._settings.error_feedback and scale != self._error_scale:
            self.wait()
            self._errors.scale(scale / self._error_scale)
            self._error_scale = scale

    def save(self, saved: Checkpoint, deadline: float) -> Checkpoint:
        if not self._settings.error_feedback:
            return saved
        unfinished = set(self._sent_in_this_step)
        for each in self._in_flight:
            if not unfinished.issuperset(each.layout) and not succeeds_by(each.work, deadline):
                unfinished.update(each.layout)
        lost = {name for bucket in unfinished for name in bucket.names}
        if lost:
            warnings.warn(
                "the saved state lacks the rounding errors of a step that did not finish, for "
                + _text.count(len(lost), "parameter"),
                stacklevel=4,
            )
        errors = {name: each for name, each in self._errors.by_name.items() if name not in lost}
        return dataclasses.replace(saved, residuals=errors, residual_scale=self._error_scale)

    def load(self, saved: Checkpoint) -> None:
        if not self._settings.error_feedback:
            return
        rank, world_size = self._context.rank, self._context.world_size
        is_own = (saved.rank, saved.world_size) == (rank, world_size)
        if saved.residuals and not is_own:
            warnings.warn(
                f"rank {rank} of {world_size} loaded the hook's state of rank {saved.rank} of "
                f"{saved.world_size}, so its error feedback starts from zero",
                stacklevel=4,
            )
        self._errors = Residuals(saved.residuals if is_own else {})
        self._error_scale = saved.residual_scale

    def _pieces(self, layout: Layout, buffers: list[torch.Tensor]) -> list[torch.Tensor]:
        if not self._settings.sends_parameters_apart:
            return buffers
        pairs = zip(layout, buffers, strict=True)
        return [piece for bucket, buffer in pairs for piece in bucket.slices(buffer)]

    def _reduce_scatter(
        self, backward: Backward, group: Group, layout: Layout, calls: list[_Call]
    ) -> None:
        early = 0
        if group.deferred < 1 and not self._settings.is_deterministic:
            ((tensors, errors),) = calls
            at = int(sum(map(torch.numel, tensors)) * (1 - group.deferred))
            parts = list(zip(_cut(tensors, at), _cut(errors, at), strict=True))
            calls, early = [each for each in parts if each[0]], int(bool(parts[0][0]))
        step, works = backward.step, []
        for number, (tensors, errors) in enumerate(calls):
            works.append(self._start(step, group, layout, tensors, errors, half="reduce_scatter"))
            if number < early:
                works.append(self._start(step, group, (), tensors, half="all_gather"))
        backward.halved.append(Halved(group, [tensors for tensors, _ in calls], early, works))

    def _start(
        self,
        step: StepRecord,
        group: Group,
        layout: Layout,
        tensors: Sequence[torch.Tensor],
        errors: Sequence[torch.Tensor] = (),
        *,
        half: str = "both",
        is_awaited_soon: bool = False,
    ) -> Work:
        """`layout` has the buckets whose rounding errors the call changes."""
        size = sum(tensor.nbytes for tensor in tensors)
        start = time.monotonic()
        work: Work = self._context.run(
            "all_reduce",
            tensors,
            residuals=errors or None,
            op="sum" if half == "all_gather" else "avg",
            algorithm=group.algorithm,
            compression=self._settings.compression,
            lane=group.lane,
            half=half,
            async_op=True,
            is_awaited_soon=is_awaited_soon,
        )
        step.collectives += 1
        step.submitting += time.monotonic() - start
        self._in_flight.append(_InFlight(step, group, half, layout, size, work))
        return work


def _cut(tensors: list[torch.Tensor], at: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cuts flat tensors in two near element `at`, and not inside a cell of compression."""
    for index, tensor in enumerate(tensors):
        if at < len(tensor):
            at -= at % _core.CELL_ELEMENTS
            head = [tensor[:at]] if at else []
            return [*tensors[:index], *head], [tensor[at:], *tensors[index + 1 :]]
        at -= len(tensor)
    return tensors, []
