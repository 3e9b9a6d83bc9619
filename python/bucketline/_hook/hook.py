"""Follows DDP's backward passes bucket by bucket, and sends each group as it fills."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from bucketline import _options, _streams
from bucketline._comm.context import Context
from bucketline._errors import Error
from bucketline._hook.backward import Backward
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.control import Control
from bucketline._hook.ddp.arrival import (
    Arrival,
    at_end_of_backward,
    finish_other_modules,
    is_in_backward,
)
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery import Delivery
from bucketline._hook.delivery.deferred import Deferred
from bucketline._hook.delivery.deferred.prospects import could_defer
from bucketline._hook.delivery.stale import Stale
from bucketline._hook.delivery.synchronous import Synchronous
from bucketline._hook.record.clock import clock_for
from bucketline._hook.record.landmarks import Landmarks
from bucketline._hook.record.recorder import Recorder
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings
from bucketline._hook.tuning.gauge import JobGauge
from bucketline._hook.tuning.revision import Revision
from bucketline._hook.tuning.tuner import Tuner
from bucketline._planning import Group, Workload

# How long a save waits for gradients that are on their way, unless the steps are longer.
_SECONDS_FOR_SAVING = 10.0
# If autograd ends this soon after the last bucket, the training thread moves the host's last group
# itself, which is faster than handing it to the background and back.
_SHORT_TAIL = 1e-3
# Ranks connect together, so any two hooks get their numbers in the same order on all ranks.
_NUMBERS = itertools.count(1)


class Hook:
    """The hook of one DDP module on one rank. All ranks create theirs together."""

    def __init__(
        self, module: DdpModule, settings: Settings, process_group: dist.ProcessGroup | None
    ) -> None:
        most = settings.most_lanes if settings.asks_for_lanes or not module.is_on_gpu else 1
        # Stale gradients keep the plan's lanes busy, so control messages get one of their own.
        lanes = min(most, _options.MAX_LANES - settings.staleness)
        self.context = Context(
            process_group or module.process_group,
            lanes=lanes + settings.staleness,
            transport=settings.transport,
            gpu_transport=settings.gpu_transport,
            lossless=settings.lossless,
            timeout=settings.timeout,
            agree_on=settings.to_agree_on(),
        )
        self._turn = (next(_NUMBERS), "")
        self._module = module
        self._settings = settings
        self._control = Control(self.context, lanes if settings.staleness else 0)
        self._sender = Sender(self.context, settings)
        self.recorder = Recorder(clock_for(module.device))
        self._delivery: Delivery = Synchronous(self._sender)
        if settings.staleness:
            self._delivery = Stale(module, settings, self._sender, self._control)
        elif settings.overlap_forward:
            self._delivery = Deferred(module, settings, self._sender, self._control, self.recorder)
        self._backward: Backward | None = None
        self._group_ending_at: dict[int, Group] = {}
        self._quiet: list[Arrival] = []  # have come, but end no group
        self._has_failed = False
        self._revision = Revision(self._control)
        self._tail = math.inf  # from the last bucket to the end of autograd, in the last step
        self.steps = 0
        self.layout: Layout = ()
        self._landmarks = Landmarks(self.recorder, module.dense)
        self.gauge = gauge = JobGauge(self._control, self.recorder, settings, module)
        self.tuner = Tuner(
            gauge, settings, _streams.kind_of(module.device), gauge.open_lanes(lanes)
        )

    @property
    def objection_to_deferring(self) -> str | None:
        return self._delivery.objection

    def could_defer(self) -> bool:
        """Whether `overlap_forward` would be of use, as far as one can tell without it."""
        return could_defer(self._module, self.recorder.optimizers)

    @property
    def has_sparse(self) -> bool:
        return self._module.has_sparse

    def receive(self, arrival: Arrival) -> None:
        """Holds its future only if another bucket or a queued callback will complete it."""
        is_quiet = arrival.has_standing_future and arrival.index not in self._group_ending_at
        if is_quiet and not self.tuner.is_profiling:
            # Between two layers the caches are cold, so these cost less when taken in a row.
            self._quiet.append(arrival)
            return
        quiet, self._quiet = self._quiet, []
        # Before a first bucket, they are what a pass has left that ended midway.
        for each in (*quiet, arrival) if arrival.index else (arrival,):
            self._or_abort(self._receive, each)

    def abort(self, reason: str) -> None:
        self._has_failed = True
        self.context.abort(reason)

    def begin_forward(self) -> None:
        # On the host a failure has spoilt no weights, so they may still be evaluated.
        if torch.is_grad_enabled() or self.context.gpu.is_open:
            with self._noting_failure():
                self.context.raise_known_failure()
        if torch.is_grad_enabled():
            self._end_unnumbered_pass()
            self.recorder.begin_forward()
        self._delivery.begin_forward(is_profiling=self.tuner.is_profiling)

    def end_forward(self, output: object) -> None:
        self._delivery.end_forward(output)
        if torch.is_grad_enabled():
            self._forget_dead_pass()
            self.recorder.end_forward()

    def confirm_weights(self) -> None:
        """Raises if the optimizer may have run on the gradients of a call that was aborted."""
        if self.context.gpu.is_open and self._settings.overlap_forward:
            self.flush()
        elif self.context.gpu.is_open:
            self.recorder.await_last_step()
            with self._noting_failure():
                self.context.raise_known_failure()

    def flush(self) -> None:
        self._end_unnumbered_pass()
        with self._noting_failure():
            self._revision.wait()
            self._sender.wait()
            self._delivery.flush()
            self.context.await_gpu()

    def close(self) -> None:
        """Raises a failure only if nothing has raised it yet, as can be so for the last step's."""
        self._end_unnumbered_pass()
        if self._backward is not None:
            self.abort("closed in the middle of a backward pass")
        self._landmarks.close()
        known = (Error,) if self._has_failed or self._delivery.has_raised else ()
        closing = contextlib.closing
        with contextlib.suppress(*known), closing(self.context), closing(self._delivery):
            self.flush()

    def save(self) -> Checkpoint:
        """The state after the last finished step. A signal handler may ask in the middle of one."""
        self._end_unnumbered_pass()
        if self.context.gpu.is_open:
            self.flush()
        deadline = time.monotonic() + max(_SECONDS_FOR_SAVING, 3 * self.recorder.longest_step())
        saved = Checkpoint(self.steps, self.context.rank, self.context.world_size)
        return self._delivery.save(self._sender.save(saved, deadline), deadline).copied()

    def load(self, saved: Checkpoint) -> None:
        saved = saved.fitted_to(self._module)
        self.flush()
        self._delivery.load(saved)
        self._sender.load(saved)
        self.steps = saved.steps

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Error:
            self._has_failed = True
            self._delivery.salvage()
            raise

    def _or_abort(self, action: Callable[..., None], argument: object) -> None:
        try:
            action(argument)
        except BaseException as error:
            # The other ranks would wait for the rest of this pass until the timeout.
            self.abort(f"{type(error).__name__} in the comm hook: {error}")
            self._backward = None
            raise

    def _receive(self, arrival: Arrival) -> None:
        if self._backward is not None and arrival.key[0] in self._backward.parameter_ids:
            self._restart(self._backward)
        backward = self._backward or self._begin()
        backward.count(arrival)
        if arrival.is_last and not backward.step.staleness:
            backward.is_awaited_soon = self._tail < _SHORT_TAIL and not self.context.gpu.is_open
        if arrival.buffer.is_sparse:
            backward.hold_sparse(arrival, self._module.process_group)
        else:
            index = self._hold(backward, arrival)
            if backward.follows_layout and (group := self._group_ending_at.get(index)):
                self._send_unsent(backward, group)
        if not backward.is_numbered:
            self._deliver_at_once(backward)
        elif arrival.is_last:
            if not backward.follows_layout:
                self._adopt(backward)
                for group in self.tuner.plan.groups:
                    self._send_unsent(backward, group)
            self._delivery.end_sending(backward)
            backward.last_arrived_at = time.monotonic()
            arrival.before_ddp_waits(functools.partial(self._finish_or_abort, backward), self._turn)

    @never_compiled
    def _finish_or_abort(self, backward: Backward) -> None:
        self._or_abort(self._finish, backward)

    def _finish(self, backward: Backward) -> None:
        self._tail = time.monotonic() - backward.last_arrived_at
        self.recorder.end_backward(backward.step)
        self._delivery.deliver(backward)
        self._end_step(backward)
        if self.tuner.count_step(self._delivery.staleness(self.steps), self._delivery.may_defer):
            self._sender.wait()
            self._revision.run(self._revise)
            self.recorder.skip_pause()

    def _revise(self) -> None:
        self.tuner.revise()
        self._take_plan()

    def _deliver_at_once(self, backward: Backward) -> None:
        """DDP may wait after any bucket of such a pass. Autograd has ended, so we may block."""
        algorithm = self._settings.only_algorithm(self.context.hosts) or "auto"
        for index in backward.futures:
            self._send_unsent(backward, Group((index,), 0, algorithm))
        self._delivery.end_sending(backward)
        finish_other_modules()
        self._delivery.deliver(backward)
        if is_in_backward():
            at_end_of_backward(self._end_unnumbered_pass)

    @never_compiled
    def _end_unnumbered_pass(self) -> None:
        """Whatever comes next tells that it is over. It needs no other rank, so the tuner rests."""
        backward = self._backward
        if backward is not None and not backward.is_numbered and not backward.futures:
            self.recorder.end_backward(backward.step)
            if not backward.follows_layout:
                self._sender.wait()  # the plan may put these buckets on other lanes
                self._adopt(backward)
            self._end_step(backward)

    def _forget_dead_pass(self) -> None:
        """Clears up after a backward pass that ended midway, once DDP has agreed to go on."""
        backward, self._backward = self._backward, None
        if backward is not None and backward.sent:
            # Where the ranks got unequally far, a barrier meets an all-reduce and reports it.
            lanes = range(self.tuner.plan.lanes)
            for work in [self.context.run("barrier", lane=lane, async_op=True) for lane in lanes]:
                work.wait()
            self._sender.wait()

    def _restart(self, last: Backward) -> None:
        self._end_unnumbered_pass()
        if self._backward is not None and last.sent:
            raise RuntimeError(
                "a backward pass ended midway, and the next overwrote buckets that were still "
                "being sent; call ddp(...) rather than ddp.forward(...), so that the hook can wait"
            )
        self._backward = None

    def _begin(self) -> Backward:
        self._revision.wait()
        is_active = is_in_backward()
        step = self.recorder.begin_step(self.steps, is_timed=is_active)
        self._delivery.begin_step(is_profiling=self.tuner.is_profiling)
        step.staleness = self._delivery.staleness(self.steps)
        scale = (
            self._settings.loss_scale() if step.staleness or self._settings.error_feedback else 1.0
        )
        self._sender.follow_scale(scale)
        counts = self._module.divides_by_active_ranks()
        active = self._control.poll([is_active], "avg") if counts else None
        defers = self.tuner.plan.defers and self._delivery.may_defer
        self._backward = Backward(
            step=step, is_active=is_active, scale=scale, active=active, defers=defers
        )
        return self._backward

    def _hold(self, backward: Backward, arrival: Arrival) -> int:
        index, known = len(backward.layout), self.layout
        if self.tuner.is_profiling:
            backward.step.ready.append(self.recorder.clock.now())
        if backward.follows_layout and index < len(known) and known[index].key == arrival.key:
            contents = known[index]
        else:
            # Nothing more is sent until the new buckets are all known, and planned for.
            backward.follows_layout = False
            contents = self._module.contents(arrival.parameters)
        if self.tuner.is_profiling:
            self.gauge.weigh(contents, arrival.buffer)
        backward.layout.append(contents)
        backward.buffers.append(arrival.buffer)
        backward.outgoing.append(self._delivery.outgoing(backward))
        backward.futures[index] = arrival.future
        return index

    def _send_unsent(self, backward: Backward, group: Group) -> None:
        if backward.sent.isdisjoint(group.buckets):
            self._sender.send(backward, group)
        elif unsent := tuple(index for index in group.buckets if index not in backward.sent):
            self._sender.send(backward, dataclasses.replace(group, buckets=unsent))

    def _adopt(self, backward: Backward) -> None:
        self.layout = backward.layout
        self._sender.wait(except_for=backward.step)
        self._delivery.adopt(self.layout)
        buckets = tuple(contents.describe() for contents in self.layout)
        self.tuner.adopt(Workload(self._module.name, buckets), backward.step.staleness)
        self._take_plan()

    def _end_step(self, backward: Backward) -> None:
        backward.step.plan = self.tuner.plan
        self._delivery.end_step(backward)
        self._sender.end_step()
        self._backward = None
        self.steps += 1
        self._landmarks.follow(self.layout, is_profiling=self.tuner.is_profiling)
        self.recorder.end_step(backward.step, self.context.wire_bytes())

    def _take_plan(self) -> None:
        self._group_ending_at = {group.buckets[-1]: group for group in self.tuner.plan.groups}
