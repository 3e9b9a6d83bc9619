"""Exact gradients whose all-gather runs beside the next forward pass.

docs/internals/overlap.md says why no read can see old values, and which file does what.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.dlpack import from_dlpack

from bucketline._hook.background import Background
from bucketline._hook.backward import Backward
from bucketline._hook.control import Control
from bucketline._hook.ddp.autograd import at_end_of_backward
from bucketline._hook.ddp.layout import Contents, Layout
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery.deferred import optimizers, placeholder
from bucketline._hook.delivery.deferred.agreement import COMPILED, Checksums, Vote
from bucketline._hook.delivery.deferred.aliases import usual_counts
from bucketline._hook.delivery.deferred.compiled import CompiledParts
from bucketline._hook.delivery.deferred.first_use import FirstUse
from bucketline._hook.delivery.deferred.gathering import Gathering
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.step import STEPS, PendingStep
from bucketline._hook.delivery.synchronous import Synchronous
from bucketline._hook.record.overlap import NO_GAIN
from bucketline._hook.record.recorder import Recorder
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings

_LOG = logging.getLogger("bucketline")
_STEPS_UNTIL_TELLING = 6  # without deferring or profiling, which is longer than a plan's trial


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
        self._context = control.context
        self._step = step = PendingStep(module.reduced, recorder)
        self._first_use = FirstUse(recorder.clock)
        self._gathering = Gathering(control.context, settings, sender, step)
        self._vote = Vote(control)
        self._checksums = Checksums(control, module.dense, recorder.clock)
        self._own_buffers: dict[Contents, torch.Tensor] = {}
        self._passes = self._idle_steps = 0
        self._has_deferred = self._has_told = False
        # As last seen, since a report may outlive the DDP module.
        self._is_wrapped = self._is_backward_in_forward = False

        placeholder.introduce_to_torch()
        optimizers.follow_steps()
        unlock_all = functools.partial(_unlock_all, step, self._first_use)
        self._compiled = CompiledParts(module.ddp, unlock_all)
        # Autograd adds to `.grad`, and DDP writes to its buckets, without asking any lock.
        self._accumulators = [get_gradient_edge(each).node for each in module.reduced]
        hooks = [each.register_prehook(step.release) for each in self._accumulators]
        self._remove_hooks = weakref.finalize(self, _remove, [self._compiled, *hooks])

    @property
    def may_defer(self) -> bool:
        module = self._module
        has_final_buckets = self._passes > module.first_step_with_final_buckets
        self._is_wrapped = module.wraps_our_hook
        return has_final_buckets and self._vote.reason_to_stop is None and not self._is_wrapped

    @property
    def objection(self) -> str | None:
        if self._compiled.need_all_at_once:
            return COMPILED
        if self._is_wrapped:
            return "a hook around comm_hook may read the gradients"
        if not isinstance(plan := self._settings.plan, str) and not plan.plan.defers:
            return "the saved plan defers nothing; save one from a run with overlap_forward=True"
        if self._is_backward_in_forward:
            return "no forward pass ends before its backward pass"
        if self._first_use.are_all_aliased:
            return "every parameter has an alias, as from a state_dict() that is kept"
        return self._vote.reason_to_stop

    @property
    def has_raised(self) -> bool:
        return self._step.has_failed

    def begin_forward(self, *, is_profiling: bool) -> None:
        self._step.is_in_forward = True
        self._first_use.end()
        is_due = is_profiling and self._recorder.deferral.first_forward is None
        is_free = not self._step.groups and not self._compiled.need_all_at_once
        if is_due and is_free and torch.is_grad_enabled():
            self._compiled.before_locking()
            self._first_use.begin(self._module.dense, usual_counts(self._module.ddp).parameter)

    def end_forward(self, output: object) -> None:
        for group in self._step.groups:
            group.settle(None)
        self._step.is_in_forward = False
        if watched := self._first_use.end():
            self._recorder.deferral.first_forward = watched

    def begin_step(self, *, is_profiling: bool) -> None:
        self._is_backward_in_forward = self._step.is_in_forward
        self._first_use.end()
        self._step.release()
        if is_profiling:
            self._vote.forget()
            self._idle_steps = 0

    def outgoing(self, backward: Backward) -> torch.Tensor:
        """The same memory through a storage of its own, so that our views are not the user's."""
        buffer, contents = backward.buffers[-1], backward.layout[-1]
        if not backward.defers:
            return buffer
        self._vote.cast(backward.step, is_compiled=self._compiled.need_all_at_once)
        if not backward.is_active:
            return buffer
        own = self._own_buffers.get(contents)
        if own is None or own.data_ptr() != buffer.data_ptr():
            own = self._own_buffers[contents] = from_dlpack(buffer.detach())
        return own

    def adopt(self, layout: Layout) -> None:
        self._own_buffers.clear()

    def end_sending(self, backward: Backward) -> None:
        self._has_deferred |= bool(backward.halved)
        on_thread = self._has_deferred and not self._module.is_on_gpu
        second_round = functools.partial(self._start_second_round, backward)
        backward.background = Background(second_round, queue=self, on_thread=on_thread)

    def deliver(self, backward: Backward) -> None:
        assert backward.background is not None
        groups = backward.background.result()
        if not groups or not self._can_wait(backward):
            super().deliver(backward)
            return
        factor = 1 / backward.active_share()
        self._defer(groups, factor)
        backward.complete(backward.buffers.__getitem__, factor, unscaled=backward.halved_buckets)

    def end_step(self, backward: Backward) -> None:
        self._passes += 1
        self._idle_steps = 0 if backward.defers else self._idle_steps + 1
        if self._idle_steps == _STEPS_UNTIL_TELLING and not self._has_told:
            self._has_told = True
            if self._context.rank == 0:
                reason = self.objection or NO_GAIN
                _LOG.warning("overlap_forward gains nothing, because %s; see report()", reason)

    def flush(self) -> None:
        self._step.finish("flush()")

    def salvage(self) -> None:
        self._step.salvage()

    def close(self) -> None:
        self._remove_hooks()
        self._first_use.end()
        self._step.release()
        STEPS.discard(self._step)
        optimizers.follow_steps()

    def _start_second_round(self, backward: Backward) -> list[PendingGroup]:
        self._vote.count()
        if self._has_deferred:
            self._checksums.count_step(is_active=backward.is_active)
        return self._gathering.start(backward)

    def _can_wait(self, backward: Backward) -> bool:
        """All ranks that have not joined answer alike."""
        return (
            backward.is_active
            and backward.follows_layout
            and self._vote.reason_to_stop is None
            and self._module.keeps_its_buckets
            and not torch.is_grad_enabled()  # as it is under create_graph=True
        )

    def _defer(self, groups: list[PendingGroup], factor: float) -> None:
        module, step = self._module, self._step
        self._compiled.before_locking()
        usual = usual_counts(module.ddp)
        step.begin(groups, self._context, usual, may_be_unused=module.may_skip_parameters)
        for group in groups if factor != 1 else ():
            group.change(list(group.members.values()), functools.partial(_scale, factor), factor)
        at_end_of_backward(step.replace_gradients)  # DDP's own callback is queued already


def _scale(factor: float, gradients: list[torch.Tensor]) -> None:
    torch._foreach_mul_(gradients, factor)


def _unlock_all(step: PendingStep, first_use: FirstUse) -> bool:
    were_locked = first_use.end() is not None or any(each.is_pending for each in step.groups)
    step.finish(None)
    return were_locked


def _remove(hooks: Sequence[Any]) -> None:
    for hook in hooks:
        hook.remove()
