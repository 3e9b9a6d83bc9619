"""Exact gradients whose all-gather runs beside the next forward pass. See docs/overlap.md.

`backlog` holds what is pending, and `guards` make any use of a parameter wait for it. `proxy` and
`updates` let clipping and the optimizer go on without waiting. `first_use` and `aliases` tell which
parameters must not wait.
"""

import functools
import itertools
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.dlpack import from_dlpack

from bucketline._hook.backward import Backward, Halved
from bucketline._hook.control import Control, Poll
from bucketline._hook.ddp.arrival import at_end_of_backward
from bucketline._hook.ddp.compiler import CompilerWatch, never_compiled
from bucketline._hook.ddp.layout import Contents, Layout
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery.deferred import aliases, guards
from bucketline._hook.delivery.deferred.backlog import Backlog, LateGradient, LateGroup
from bucketline._hook.delivery.deferred.first_use import FirstUse
from bucketline._hook.delivery.deferred.norms import OwnShare
from bucketline._hook.delivery.deferred.proxy import Proxy
from bucketline._hook.delivery.deferred.updates import Updates
from bucketline._hook.delivery.deferred.waits import Waits
from bucketline._hook.delivery.optimizer_steps import OptimizerSteps
from bucketline._hook.delivery.synchronous import Synchronous
from bucketline._hook.record.recorder import Recorder
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings
from bucketline._planning import Group

# After so many steps in a row that forced a wait for most of the late bytes, deferring stops.
_MOST_FORCED_STEPS = 16
_COMPILED = "torch.compile reads parameters without asking"
_FORCED = "the training loop needs the gradients before the next forward pass"
_OBJECTIONS = (None, _FORCED, _COMPILED)

_BACKLOGS: weakref.WeakSet[Backlog] = weakref.WeakSet()


class _Kit(NamedTuple):
    """What a deferred group needs in every step, for as long as its buffers stay."""

    buffers: list[torch.Tensor]
    share: OwnShare
    late: LateGroup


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
        self._module, self._settings, self._control, self._recorder = (
            module,
            settings,
            control,
            recorder,
        )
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
        self._kits: dict[Group, _Kit] = {}
        self._passes = self._forced_steps = 0
        self._objections: Poll | None = None
        self._objection: str | None = None  # that all ranks have heard

    @property
    def may_defer(self) -> bool:
        return self._objection is None and self._passes > self._module.first_step_with_final_buckets

    @property
    def objection(self) -> str | None:
        if self._compiler.has_interfered:
            return _COMPILED
        return self._first_use.objection_to_all or self._objection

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
            self._objection, self._forced_steps = None, 0

    def outgoing(self, backward: Backward) -> torch.Tensor:
        """The same memory through a storage of its own, so that our views are not the user's."""
        buffer, contents = backward.buffers[-1], backward.layout[-1]
        if not backward.defers:
            return buffer
        if self._objections is None:
            self._objections = self._control.poll([self._own_objection(backward)], "max")
        if not backward.is_active:
            return buffer
        own = self._own_buffers.get(contents)
        if own is None or own.data_ptr() != buffer.data_ptr():
            own = self._own_buffers[contents] = from_dlpack(buffer.detach())
        return own

    def adopt(self, layout: Layout) -> None:
        self._own_buffers.clear()

    def deliver(self, backward: Backward) -> None:
        objections, self._objections = self._objections, None
        if objections is not None:
            self._objection = _OBJECTIONS[int(objections.result()[0])]
        self._kits = {each.group: self._kit_for(backward, each) for each in backward.halved}
        if not self._kits:
            super().deliver(backward)
            return
        groups = self._share_norms_and_gather(backward)
        if not self._can_wait(backward):
            super().deliver(backward)
            return
        factor = 1 / backward.active_share()
        self._guard(backward, groups, factor)
        late = {index for group in self._kits for index in group.buckets}
        backward.complete(backward.buffers.__getitem__, factor, unscaled=late)

    def end_step(self, backward: Backward) -> None:
        self._passes += 1
        if self._settings.error_feedback:
            late = {index for group in self._kits for index in group.buckets}
            known = [each for index, each in enumerate(backward.buffers) if index not in late]
            self._sender.drop_errors_if_overflowed(
                known + [kit.late.squares for kit in self._kits.values()]
            )

    def flush(self) -> None:
        self._backlog.deliver_all("flush()")

    def salvage(self) -> None:
        self._backlog.salvage()

    def close(self) -> None:
        self._take_off()

    def _own_objection(self, backward: Backward) -> int:
        is_forced = any(each.reach > 0.5 for each in backward.step.deferral.forced_waits)
        self._forced_steps = self._forced_steps + 1 if is_forced else 0
        if self._compiler.has_interfered:
            return _OBJECTIONS.index(_COMPILED)
        return _OBJECTIONS.index(_FORCED if self._forced_steps >= _MOST_FORCED_STEPS else None)

    def _kit_for(self, backward: Backward, halved: Halved) -> _Kit:
        buffers = [backward.outgoing[index] for index in halved.group.buckets]
        kit = self._kits.get(halved.group)
        if kit is not None and all(map(operator.is_, kit.buffers, buffers)):
            return kit
        flat: list[torch.Tensor] = []
        views: list[tuple[torch.Tensor, torch.Tensor]] = []
        for index, buffer in zip(halved.group.buckets, buffers, strict=True):
            contents = backward.layout[index]
            flat += contents.slices(buffer)
            views += zip(contents.parameters, dict(contents.views(buffer)).values(), strict=True)
        late = LateGroup(self._backlog, views)
        for each in late.gradients:
            # A norm from shares depends on the plan, and so on timing.
            each.proxy = Proxy.of(each, answers_norms=not self._settings.is_deterministic)
        return _Kit(buffers, OwnShare(flat, self._sender.own_elements(halved)), late)

    def _share_norms_and_gather(self, backward: Backward) -> list[LateGroup]:
        """Returns the groups in the order they will arrive."""
        counts = [len(kit.late.gradients) for kit in self._kits.values()]
        squares = torch.zeros(sum(counts), dtype=torch.float64, device=self._module.device)
        for halved, own in zip(backward.halved, squares.split(counts), strict=True):
            for work in halved.works:
                work.wait()
            kit = self._kits[halved.group]
            kit.share.add_squares(own)
            kit.late.squares = own
        self._sender.wait()
        summing = self._control.context.run("all_reduce", squares, async_op=True)
        backward.step.collectives += 1
        in_turn = sorted(backward.halved, key=lambda each: each.group.turn)
        sizes = list(itertools.accumulate(each.late_bytes for each in in_turn))
        groups = [self._kits[each.group].late for each in in_turn]
        for halved, group, size in zip(in_turn, groups, sizes, strict=True):
            group.works = self._sender.gather(backward, halved)
            group.reach = size / max(sizes[-1], 1)
        summing.wait()
        return groups

    def _can_wait(self, backward: Backward) -> bool:
        """All ranks that have not joined answer alike."""
        module = self._module
        return (
            backward.is_active
            and backward.follows_layout
            and self._objection is None
            and module.leaves_results_alone()
            and not torch.is_grad_enabled()  # as it is under create_graph=True
            and all(
                guards.can_guard(each.parameter)
                for kit in self._kits.values()
                for each in kit.late.gradients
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
        for index in (index for group in self._kits for index in group.buckets):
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
