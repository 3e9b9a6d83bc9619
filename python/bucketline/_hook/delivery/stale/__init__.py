"""Pipe-SGD's pipeline of width two: a step gets the gradients of the step before."""

import collections
import dataclasses
import math
import warnings
import weakref

import torch

from bucketline._errors import MismatchError
from bucketline._hook.backward import Backward
from bucketline._hook.buffers import BucketCopies
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.control import AsyncResult, Control
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery import Delivery
from bucketline._hook.delivery.stale.correction import Correction
from bucketline._hook.delivery.stale.misuse import ClearingGuard, OptimizerGuard
from bucketline._hook.delivery.stale.overflow import overflows
from bucketline._hook.delivery.stale.unused import UnusedParameters
from bucketline._hook.delivery.stale.updates import UpdateWatcher, Wrapper, without_gradients
from bucketline._hook.delivery.synchronous import Synchronous
from bucketline._hook.record.recorder import StepRecord
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings


class Stale(Delivery):
    """Two copies of the gradients take turns: one is sent while the other arrives and is used."""

    def __init__(
        self, module: DdpModule, settings: Settings, sender: Sender, control: Control
    ) -> None:
        self._module = module
        self._settings = settings
        self._sender = sender
        self._control = control
        self._warm_up = Synchronous(sender)
        self._start(Checkpoint())

    def _start(self, saved: Checkpoint) -> None:
        module = self._module
        self._has_resumed = saved.steps > 0
        self._outgoing = BucketCopies()
        self._pending = BucketCopies(saved.pending)  # empty until the pipeline has filled
        self._pending_scale = saved.pending_scale  # their factor over the true gradients
        self._unused = UnusedParameters(module.parameters, saved.absent)
        self._pending_step: StepRecord | None = None  # the step that sent them
        # With a GradScaler or under join(): whether any rank has overflowed, and any has joined.
        self._flags: AsyncResult | None = None
        self._is_skipping = False  # after an overflow, in a step that GradScaler skips
        self._progress: AsyncResult | None = None
        self._has_compared_progress = False
        self._corrects = self._settings.correct_staleness
        self._correction = Correction(module.parameters, saved.offsets if self._corrects else {})
        self._clearing = ClearingGuard(module.dense)
        self._optimizers = OptimizerGuard(module.dense, self._settings.grad_scaler)
        self._updates = UpdateWatcher()
        hooks = self._clearing.hooks
        hooks.callback(self._optimizers.unmark_gradients)
        hooks.callback(self._updates.close)
        self._remove_hooks = weakref.finalize(self, hooks.close)

    def staleness(self, step: int) -> int:
        first = max(self._settings.warmup_steps, self._module.first_step_with_final_buckets)
        return int(step >= first or bool(self._pending.by_name))

    def begin_forward(self, *, is_profiling: bool) -> None:
        self._updates.end()

    def outgoing(self, backward: Backward) -> torch.Tensor:
        """A copy, since the next backward pass overwrites DDP's buffer."""
        buffer = backward.buffers[-1]
        if not backward.step.staleness:
            return buffer
        return self._outgoing.store(backward.layout[-1], buffer)

    def end_sending(self, backward: Backward) -> None:
        if not self._has_compared_progress:
            self._progress = self._send_progress(backward.step)
        scales_loss = self._settings.scales_loss
        if backward.step.staleness and (scales_loss or self._module.is_under_join):
            buffers = [backward.buffers[index] for index in backward.futures if scales_loss]
            own = [bool(overflows(buffers, self._settings.compression)), not backward.is_active]
            self._flags = self._control.all_reduce_async(own, "max")

    def deliver(self, backward: Backward) -> None:
        if self._progress is not None:
            self._compare_progress(self._progress)
        if not backward.step.staleness:
            self._warm_up.deliver(backward)
            return
        layout, buffers = backward.layout, backward.buffers
        self._sender.wait(except_for=backward.step)
        # GradScaler has to see an overflow at the scale that caused it. It then skips the update,
        # so this step's gradients are dropped and the pending ones wait for the next.
        self._is_skipping |= self._flags is not None and bool(self._flags.result()[0])
        if self._is_skipping:
            self._sender.wait()  # the next pass overwrites the same copies
            backward.complete(lambda index: buffers[index].fill_(math.inf))
        elif self._pending.by_name:
            self._pending.scale(backward.scale / self._pending_scale)
            self._pending_scale = backward.scale
            backward.complete(lambda index: self._pending.read(layout[index], buffers[index]))
        else:
            backward.complete(lambda index: buffers[index].zero_())

    def end_step(self, backward: Backward) -> None:
        if backward.is_active:
            self._optimizers.note_pass()
        wrappers: list[Wrapper] = [self._optimizers.around, self._clearing.around]
        if self._flags is not None and self._flags.result()[1]:
            # A rank that has joined makes no updates, so its offsets would differ when it returns.
            self._correction.offsets.clear()
        elif self._corrects and self._pending.by_name and not self._is_skipping:
            wrappers.append(self._correction.around)
        if backward.step.staleness:
            if not self._pending.by_name:
                wrappers.append(without_gradients)
            self._clearing.note_delivery()
            self._swap_copies(backward)
        self._flags = None
        self._updates.expect(self._module.dense, wrappers)
        # A marked gradient is clipped by other kernels, and a resumed run must keep its bits.
        if not (self._has_resumed and self._settings.is_deterministic):
            self._optimizers.mark_gradients()

    def _swap_copies(self, backward: Backward) -> None:
        if self._is_skipping:
            self._is_skipping = False
            return
        if self._module.finds_unused and backward.is_active:
            self._unused.correct_after_ddp(self._pending.by_name)
        self._pending_step = backward.step
        self._pending, self._outgoing = self._outgoing, self._pending
        self._pending_scale = backward.scale * backward.active_share()

    def save(self, saved: Checkpoint, deadline: float) -> Checkpoint:
        saved = dataclasses.replace(saved, offsets=self._correction.offsets)
        if not self._sender.has_sent(self._pending_step, deadline):
            warnings.warn(
                "the saved state lacks the last step's gradient, which has not arrived; a run "
                "that resumes from it skips one update",
                stacklevel=4,
            )
            return saved
        return dataclasses.replace(
            saved,
            pending=self._pending.by_name,
            pending_scale=self._pending_scale,
            absent=sorted(self._unused.absent),
        )

    def load(self, saved: Checkpoint) -> None:
        self.close()
        self._start(saved)

    def close(self) -> None:
        self._remove_hooks()

    def _send_progress(self, step: StepRecord) -> AsyncResult:
        """Ranks that resumed differently would apply different gradients, and never notice."""
        context = self._control.context
        own = [0.0] * context.world_size + [not self._pending.by_name, not self._correction.offsets]
        own[context.rank] = 2 * step.number + step.staleness
        # On the gradients' lane, so that a rank which loaded nothing is caught too.
        return Control(context, lane=0).all_reduce_async(own, "sum")

    def _compare_progress(self, answer: AsyncResult) -> None:
        *progress, without_gradient, without_offsets = answer.result()
        usual = collections.Counter(progress).most_common(1)[0][0]
        if odd := [rank for rank, value in enumerate(progress) if value != usual]:
            raise MismatchError(
                f"the hook on rank {odd[0]} is at step {progress[odd[0]] // 2:.0f} and others at "
                f"step {usual // 2:.0f}, or their pipelines differ; call load_state_dict() on "
                "every rank",
                odd,
            )
        if without_gradient and self._pending.by_name:
            warnings.warn(
                "some rank's saved state lacks the pending gradient, so all skip one update",
                stacklevel=2,
            )
            self._pending = BucketCopies()
        if without_offsets:
            self._correction.offsets.clear()
        self._progress, self._has_compared_progress = None, True
