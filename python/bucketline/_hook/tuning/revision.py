"""Runs the tuner's exchanges without blocking a rank that another is waiting for."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from bucketline._comm.context import succeeds_by
from bucketline._hook.control import Control

# All ranks have just had the same gradients, so one that is this late is waiting for something.
_SECONDS_FOR_LATE_RANKS = 2.0


class Revision:
    """A rank may be held up by another DDP module, whose calls this rank has yet to start.

    That is so if one rank has two backward passes, or a nested one, where another has one. Training
    then goes on, and a thread revises the plan once that rank has come.
    """

    def __init__(self, control: Control) -> None:
        self._control = control
        self._running: Future[None] | None = None

    def run(self, revise: Callable[[], None]) -> None:
        context = self._control.context
        # A GPU's calls must be launched in one order, which a thread would upset.
        if context.gpu.is_open or self._have_all_come():
            revise()
            return
        context.raise_known_failure()
        executor = ThreadPoolExecutor(1, "bucketline-tuner")
        self._running = executor.submit(revise)
        executor.shutdown(wait=False)
        self._running.add_done_callback(self._abort_if_failed)

    def wait(self) -> None:
        """Must come before the hook's next call."""
        if self._running is not None:
            self._running.result()
            self._running = None

    def _have_all_come(self) -> bool:
        poll = self._control.poll([0], "max")
        return succeeds_by(poll.work, time.monotonic() + _SECONDS_FOR_LATE_RANKS)

    def _abort_if_failed(self, running: Future[None]) -> None:
        if (error := running.exception()) is not None:
            self._control.context.abort(f"{type(error).__name__} in the tuner: {error}")
