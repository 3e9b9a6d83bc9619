"""The deferred groups of one DDP module's last step. It times their waits and failures."""

import contextlib
import os
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch

from bucketline import _streams, _text
from bucketline._comm.context import Context
from bucketline._errors import Error
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.deferred import gpu, worker
from bucketline._hook.delivery.deferred.aliases import UsualCounts
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.delivery.deferred.norms import Tensors
from bucketline._hook.delivery.deferred.torch_internals import skipped_by_compiler
from bucketline._hook.record.recorder import ForcedWait, LateUpdate, Recorder

_LIBRARIES = ("bucketline", "torch", "contextlib", "copy", "pickle", "weakref")
STEPS: "weakref.WeakSet[PendingStep]" = weakref.WeakSet()


class PendingStep:
    """Its groups' locks keep it alive, so no update is lost if the DDP module is collected."""

    usual: UsualCounts
    is_in_forward = has_failed = _awaits_ddp = False
    _context: Context | None = None

    def __init__(self, parameters: Tensors, device: torch.device, recorder: Recorder) -> None:
        # For a callback of the user's that autograd runs between DDP's and ours.
        cause = "using a parameter at the end of backward"
        self._locks = Locks(lambda _: self.settle(cause), locks_grad=True)
        self.parameter_ids, self.device, self.recorder = set(map(id, parameters)), device, recorder
        self.groups: list[PendingGroup] = []  # in the order they arrive
        STEPS.add(self)

    def begin(
        self, groups: list[PendingGroup], context: Context, usual: UsualCounts, *, may_skip: bool
    ) -> None:
        """DDP has yet to write the gradients, so the parameters are locked until it has."""
        self.groups, self._context, self.usual = groups, context, usual
        for group in groups:
            group.before_ddp_writes(may_skip=may_skip)
            self._locks.lock(group.parameters)
        self._awaits_ddp = True

    @never_compiled
    def replace_gradients(self) -> None:
        def replace() -> list[PendingGroup]:
            groups, self._awaits_ddp = self.groups if self._awaits_ddp else [], False
            self._locks.unlock_all()
            return [each for each in groups if each.replace_gradients(self.usual)]

        if self._awaits_ddp:
            for group in worker.run(replace, self.device):
                group.settle("a kept alias of a gradient")
            if gpu.may_replay_graphs(self.device):
                self.settle("a CUDA graph that may read the weights")

    def settle(self, cause: str | None) -> None:
        self.replace_gradients()
        for group in self.groups:
            group.settle(cause)

    def settle_in_background(self) -> None:
        """Takes the updates off the forward pass's thread. A GPU's only launches them."""

        def settle_next() -> None:
            """One group in each job, so that a reader's job need not wait for all of them."""
            with contextlib.suppress(Exception):  # the group's first use meets it again
                waiting.pop(0).wait_and_run()
                if waiting:
                    worker.run_in_background(settle_next)

        waiting = [group for group in self.groups if group.updating]
        if waiting and not _streams.is_gpu(self.device):
            worker.run_in_background(settle_next)

    @skipped_by_compiler
    def before_accumulating(self, _: object) -> None:
        """Autograd adds to `.grad`, and DDP writes to its buckets, without asking any lock."""
        if self.groups:
            self.release()

    @never_compiled
    def release(self) -> None:
        """Also ends the sharing of norms, which all ranks must do between the same two norms."""
        self.settle(None)
        for group in self.groups:
            group.norms.known.clear()
            group.release()
        self.groups, self._context = [], None

    def salvage(self) -> None:
        """After a failure it keeps what has arrived, so that the model can still be saved."""
        self.has_failed, self._awaits_ddp = True, False
        self._locks.unlock_all()
        if lost := worker.run(lambda: sum(each.drop_unless_arrived() for each in self.groups)):
            warnings.warn(
                f"the last step's update is missing from {_text.count(lost, 'parameter')}, "
                "because the gradients never arrived",
                stacklevel=2,
            )

    def abort(self, reason: str) -> None:
        if self._context is not None:
            self._context.abort(reason)

    @contextlib.contextmanager
    def waiting(self, cause: str | None, reach: float) -> Iterator[Callable[[], None]]:
        """Times a wait, and yields what to call when the gradients have arrived."""
        clock, deferral = self.recorder.clock, self.recorder.deferral
        marks = [clock.now()]
        try:
            yield lambda: marks.append(clock.now())
        except Error:
            self.salvage()
            raise
        deferral.late_updates.append(LateUpdate(marks[0], marks[-1], clock.now()))
        if cause is not None and not self.is_in_forward:  # the plan expects those of forward
            deferral.forced_waits.append(ForcedWait(cause, _place_for_the_report(), reach))


def _place_for_the_report() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown place"


def _settle_before_fork() -> None:
    """A child could never do it."""
    for step in list(STEPS):
        step.settle("starting a process")


os.register_at_fork(before=_settle_before_fork)
