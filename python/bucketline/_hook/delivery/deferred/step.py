"""The deferred groups of one DDP module's last step. It times their waits, and their failures."""

import contextlib
import os
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from bucketline import _streams, _text
from bucketline._comm.context import Context
from bucketline._errors import Error
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.deferred import worker
from bucketline._hook.delivery.deferred.aliases import Usual
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.record.recorder import ForcedWait, LateUpdate, Recorder

_LIBRARIES = ("bucketline", "torch", "contextlib", "copy", "pickle", "weakref")
STEPS: "weakref.WeakSet[PendingStep]" = weakref.WeakSet()


class PendingStep(Locks):
    """Its locks keep it alive, so no update is lost if the DDP module is collected."""

    groups: Sequence[PendingGroup] = ()  # in the order they arrive
    usual: Usual
    is_in_forward = has_failed = _is_unguarded = False
    _context: Context | None = None

    def __init__(self, parameters: Sequence[torch.Tensor], recorder: Recorder) -> None:
        super().__init__(passes_gradients=False)
        self.parameter_ids, self.recorder = set(map(id, parameters)), recorder
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self.streams: list[_streams.Stream] = []
        STEPS.add(self)

    @property
    def updates(self) -> int:
        return sum(each.is_updating for group in self.groups for each in group.members.values())

    def begin(
        self, groups: list[PendingGroup], context: Context, usual: Usual, *, may_be_unused: bool
    ) -> None:
        """DDP has yet to write the gradients, so `replace_gradients` has to follow."""
        self.groups, self._context, self.usual = groups, context, usual
        parameters = [each.parameter for group in groups for each in group.members.values()]
        known = (each for each in parameters if may_be_unused and each.grad is not None)
        self._versions = {id(each): each.grad._version for each in known}  # type: ignore[union-attr]
        for group in groups:
            group.begin()
        self._is_unguarded = True
        self.lock(*parameters)

    @never_compiled
    def replace_gradients(self) -> None:
        def replace() -> list[PendingGroup]:
            groups, self._is_unguarded = self.groups if self._is_unguarded else (), False
            self.unlock_all()
            return [each for each in groups if each.replace_gradients(self.usual, self._versions)]

        for group in worker.run(replace):
            group.finish("a kept alias of a gradient")

    def before_use(self, locked: Any) -> None:
        """For a callback of the user's that autograd runs between DDP's and ours."""
        self.unlock(locked)
        self.replace_gradients()
        self.finish("using a parameter at the end of backward")

    def finish(self, cause: str | None) -> None:
        for group in self.groups:
            group.finish(cause)

    @never_compiled
    def release(self, *_: object) -> None:
        """Also ends the sharing of norms, which all ranks must do between the same two norms."""
        if groups := self.groups:
            if self._is_unguarded:  # the backward pass raised before our callback
                self.replace_gradients()
            for group in groups:
                for each in group.members.values():
                    each.shares_norm = False
                group.finish(None)
                for each in group.members.values():
                    each.release()
            self.groups, self._context = (), None

    def salvage(self) -> None:
        """After a failure it keeps what has arrived, so that the model can still be saved."""
        self.has_failed = True
        self._is_unguarded = False
        self.unlock_all()
        if lost := worker.run(lambda: sum(each.drop_unless_arrived() for each in self.groups)):
            warnings.warn(
                f"the last step's update is missing from {_text.count(lost, 'parameter')}, "
                "because the gradients never arrived",
                stacklevel=2,
            )

    def give_up(self, error: BaseException) -> Error:
        reason = f"{type(error).__name__} in the middle of a deferred update: {error}"
        if self._context is not None:
            self._context.abort(reason)
        return Error(f"{reason}. These weights are spoilt; restart from the last checkpoint")

    @contextlib.contextmanager
    def waiting(self, cause: str | None, reach: float) -> Iterator[Callable[[], None]]:
        """Yields what to call when the wait is over. The plan expects those of a forward pass."""
        clock, deferral = self.recorder.clock, self.recorder.deferral
        marks = [clock.now()]
        try:
            yield lambda: marks.append(clock.now())
        except Error:
            self.salvage()
            raise
        deferral.late_updates.append(LateUpdate(marks[0], marks[-1], clock.now()))
        if cause is not None and not self.is_in_forward:
            deferral.forced_waits.append(ForcedWait(cause, _place_for_the_report(), reach))


def _place_for_the_report() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown place"


def finish_before_fork() -> None:
    """A child could never finish them."""
    for step in list(STEPS):
        step.finish("starting a process")


os.register_at_fork(before=finish_before_fork)
