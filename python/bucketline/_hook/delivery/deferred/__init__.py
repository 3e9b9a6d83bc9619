"""Exact gradients whose all-gather runs beside the next forward pass. See docs/overlap.md.

`gathering` starts the all-gathers, `backlog` holds what is pending, and `guards` make any use of a
parameter wait for it. `proxy` and `updates` let clipping and the optimizer go on without waiting.
`first_use`, `aliases` and `objections` tell what must not be deferred.
"""

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.dlpack import from_dlpack

from bucketline._hook.backward import Backward
from bucketline._hook.control import Control
from bucketline._hook.ddp.arrival import at_end_of_backward
from bucketline._hook.ddp.compiler import CompilerWatch, never_compiled
from bucketline._hook.ddp.layout import Contents, Layout
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery.deferred import aliases, guards
from bucketline._hook.delivery.deferred.backlog import Backlog, LateGradient, LateGroup
from bucketline._hook.delivery.deferred.first_use import FirstUse
from bucketline._hook.delivery.deferred.gathering import Gathering
from bucketline._hook.delivery.deferred.objections import COMPILED, Objections
from bucketline._hook.delivery.deferred.updates import Updates
from bucketline._hook.delivery.deferred.waits import Waits
from bucketline._hook.delivery.optimizer_steps import OptimizerSteps
from bucketline._hook.delivery.synchronous import Synchronous
from bucketline._hook.record.recorder import Recorder
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings

_BACKLOGS: weakref.WeakSet[Backlog] = weakref.WeakSet()


class Deferred(Synchronous):
    """Every rank starts every all-gather in backward, whatever its user does afterwards."""

    def __init__(
        self,
        module: DdpModule,
        settings: Settings,
        sender: Sender,
        control: Control,
        recorder: Recorder,
    ) -> None:
        super().__init__(sender)
        self._module, self._settings, self._recorder = module, settings, recorder
        tables = guards.Tables(module.ddp.module.modules())
        self._backlog = backlog = Backlog(tables, Waits(recorder))
        self._first_use = FirstUse(module, tables, recorder.clock)
        updates = Updates(backlog, self._first_use, recorder)
        self._compiler = CompilerWatch(functools.partial(_make_way, backlog, self._first_use))
        self._hooks: list[Any] = [
            self._compiler,
            OptimizerSteps(updates.before_step, updates.after_step),
        ]
        self._accumulators: list[Node] = []
        self._take_off = weakref.finalize(self, _take_off, backlog, self._first_use, self._hooks)
        self._take_off.atexit = False
        _BACKLOGS.add(backlog)

        self._own_buffers: dict[Contents, torch.Tensor] = {}
        self._gathering = Gathering(control.context, settings, sender, backlog)
        self._late: list[LateGroup] = []
        self._objections = Objections(control)
        self._passes = 0
        self._is_wrapped = False  # as last seen, since a report may outlive the DDP module

    @property
    def may_defer(self) -> bool:
        module = self._module
        has_final_buckets = self._passes > module.first_step_with_final_buckets
        self._is_wrapped = module.wraps_our_hook
        return has_final_buckets and self._objections.agreed is None and not self._is_wrapped

    @property
    def objection(self) -> str | None:
        if self._compiler.has_interfered:
            return COMPILED
        if self._is_wrapped:
            return "a hook around comm_hook may read the gradients"
        if not isinstance(plan := self._settings.plan, str) and not plan.plan.defers:
            return "the saved plan defers nothing; save one from a run with overlap_forward=True"
        return self._first_use.objection_to_all or self._objections.agreed

    @property
    def has_raised(self) -> bool:
        return self._backlog.has_failed

    def begin_forward(self, *, is_profiling: bool) -> None:
        self._backlog.waits.is_in_forward = True
        self._first_use.cancel()
        self._compiler.renew()
        is_due = is_profiling and self._recorder.deferral.first_forward is None
        is_due |= not self._first_use.has_watched
        is_free = not self._backlog.groups and not self._compiler.has_interfered
        if is_due and is_free and torch.is_grad_enabled():
            self._first_use.begin()

    def end_forward(self, output: object) -> None:
        self._backlog.update_all(None)
        self._backlog.waits.is_in_forward = False
        if watched := self._first_use.end(output):
            self._recorder.deferral.first_forward = watched

    def begin_step(self, *, is_profiling: bool) -> None:
        self._first_use.cancel()
        self._backlog.release_all()
        if is_profiling:
            self._objections.forget()

    def outgoing(self, backward: Backward) -> torch.Tensor:
        """The same memory through a storage of its own, so that our views are not the user's."""
        buffer, contents = backward.buffers[-1], backward.layout[-1]
        if not backward.defers:
            return buffer
        self._objections.ask(backward.step, is_compiled=self._compiler.has_interfered)
        if not backward.is_active:
            return buffer
        own = self._own_buffers.get(contents)
        if own is None or own.data_ptr() != buffer.data_ptr():
            own = self._own_buffers[contents] = from_dlpack(buffer.detach())
        return own

    def adopt(self, layout: Layout) -> None:
        self._own_buffers.clear()

    def deliver(self, backward: Backward) -> None:
        self._objections.hear()
        self._late = self._gathering.start(backward)
        if not self._late or not self._can_wait(backward):
            super().deliver(backward)
            return
        factor = 1 / backward.active_share()
        self._guard(backward, self._late, factor)
        backward.complete(backward.buffers.__getitem__, factor, unscaled=backward.halved_buckets)

    def end_step(self, backward: Backward) -> None:
        self._passes += 1

    def flush(self) -> None:
        self._backlog.deliver_all("flush()")

    def salvage(self) -> None:
        self._backlog.salvage()

    def close(self) -> None:
        self._take_off()

    def _can_wait(self, backward: Backward) -> bool:
        """All ranks that have not joined answer alike."""
        module = self._module
        return (
            backward.is_active
            and backward.follows_layout
            and self._objections.agreed is None
            and module.keeps_its_buckets
            and not torch.is_grad_enabled()  # as it is under create_graph=True
            and all(
                guards.can_guard(each.parameter) for group in self._late for each in group.gradients
            )
        )

    def _guard(self, backward: Backward, groups: list[LateGroup], factor: float) -> None:
        backlog, module = self._backlog, self._module
        gradients = [each for group in groups for each in group.gradients]
        held = self._held_gradients(backward)
        backlog.groups = groups
        backlog.by_parameter = {id(each.parameter): each for each in gradients}
        backlog.stream = torch.cuda.current_stream(module.device) if module.is_on_gpu else None
        versions = (
            [_version(each.parameter.grad) for each in gradients]
            if module.may_skip_parameters
            else []
        )
        for group in groups:
            if factor != 1:
                group.note(functools.partial(_scale, factor), group.gradients)
                group.squares.mul_(factor**2)
        for each in gradients:
            each.is_owed = each.shares_norm = True
            guards.guard(each.parameter, each, values=False)
        self._compiler.renew()
        self._watch_accumulators()

        def after_ddp() -> None:
            for each, version in zip(gradients, versions, strict=False):
                each.forget_if_unwritten(version)
            for parameter in held:
                backlog.by_parameter[id(parameter)].deliver("a kept reference to a gradient")

        # DDP's own callback is queued already.
        at_end_of_backward(never_compiled(after_ddp))

    def _held_gradients(self, backward: Backward) -> list[torch.Tensor]:
        are_views = self._module.ddp.gradient_as_bucket_view
        held: list[torch.Tensor] = []
        for index in backward.halved_buckets:
            parameters = backward.layout[index].parameters
            if are_views and aliases.is_bucket_viewed(backward.buffers[index], len(parameters)):
                held += parameters
            else:
                held += (
                    each
                    for each in parameters
                    if aliases.is_gradient_held(each, is_bucket_view=are_views)
                )
        return held

    def _watch_accumulators(self) -> None:
        """Autograd adds to `.grad`, and DDP writes to its buckets, without asking any guard."""
        if not self._accumulators:
            self._accumulators = [get_gradient_edge(each).node for each in self._module.reduced]
            release = self._backlog.before_accumulating
            self._hooks += (each.register_prehook(release) for each in self._accumulators)


def _version(gradient: torch.Tensor | None) -> int | None:
    return None if gradient is None else gradient._version


def _scale(factor: float, gradients: list[LateGradient]) -> None:
    torch._foreach_mul_([each.values for each in gradients], factor)


def _make_way(backlog: Backlog, first_use: FirstUse) -> bool:
    """For torch.compile. Returns whether the code that it compiles may read our parameters."""
    is_concerned = backlog.waits.is_in_forward or backlog.is_guarding()
    first_use.cancel()
    backlog.deliver_all(None)
    return is_concerned


def _take_off(backlog: Backlog, first_use: FirstUse, hooks: Sequence[Any]) -> None:
    for hook in hooks:
        hook.remove()
    first_use.cancel()
    backlog.release_all()


def _deliver_before_fork() -> None:
    """A child could never finish them."""
    for backlog in list(_BACKLOGS):
        backlog.deliver_all("starting a process")


os.register_at_fork(before=_deliver_before_fork)
