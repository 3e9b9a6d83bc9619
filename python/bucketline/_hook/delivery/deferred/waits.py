"""Times the waits for late gradients, and finds the line of the user's code that forced one."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator

from bucketline._hook.record.recorder import ForcedWait, LateUpdate, Recorder

_LIBRARIES = ("bucketline", "torch", "contextlib", "copy", "pickle", "weakref")


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_in_forward = False

    @contextlib.contextmanager
    def timing(self, cause: str | None, reach: float) -> Iterator[Callable[[], None]]:
        """Yields what to call when the wait is over. The plan expects those of a forward pass."""
        clock = self._recorder.clock
        marks = [clock.now()]
        yield lambda: marks.append(clock.now())
        deferral = self._recorder.deferral
        deferral.late_updates.append(LateUpdate(marks[0], marks[1], clock.now()))
        if cause is not None and not self.is_in_forward:
            deferral.forced_waits.append(ForcedWait(cause, _place_in_user_code(), reach))


def _place_in_user_code() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown place"
