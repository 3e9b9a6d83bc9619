"""Acts on asynchronous calls as they end, without anyone having to wait for them."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from bucketline import _core
from bucketline._errors import Error

_log = logging.getLogger("bucketline")

# Gets the call's failure, if it failed.
Callback = Callable[[Error | None], object]

_THREAD_NAME = "bucketline-futures"
# A thread that waits for one of our calls wakes several times in this many seconds.
_LONGEST_SLEEP = 0.2


class Completer:
    """Runs callbacks on threads of its own, since the engine's threads never take the GIL.

    Callbacks run one after another, so that the calls which they start have the same order on all
    ranks. But one that falls asleep may be waiting for the next, as Gloo's two threads allow.
    """

    def __init__(self, endings: _core.Endings) -> None:
        self._endings = endings
        self._tickets = itertools.count(1)
        self._watched: dict[int, tuple[_core.Work, Callback]] = {}
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._next_in_line = threading.Lock()
        self._running: tuple[threading.Event, int] | None = None  # with its thread's CPU clock

    def when_done(self, work: _core.Work, callback: Callback) -> None:
        # A callback that starts a collective may go on to wait for its future, as PowerSGD's do.
        # A transfer cannot be awaited here, since its match may depend on what the callback does.
        if threading.current_thread() in self._threads and not _core.is_transfer(work):
            _finish(work, callback)
            return
        ticket = next(self._tickets)
        self._watched[ticket] = (work, callback)
        is_pending = False
        try:
            is_pending = _core.watch(work, ticket)
        finally:
            if not is_pending:
                del self._watched[ticket]
        if not is_pending:
            _finish(work, callback)
            return
        with self._starting:
            while len(self._threads) < 2:
                self._threads.append(threading.Thread(None, self._serve, _THREAD_NAME, daemon=True))
                self._threads[-1].start()

    def future_of(
        self, work: _core.Work, tensors: list[torch.Tensor]
    ) -> "torch.futures.Future[list[torch.Tensor]]":
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        self.when_done(work, partial(_settle, future, tensors))
        return future

    def join(self) -> None:
        """Once the dispatcher is closed, waits for the last callbacks."""
        if threading.current_thread() not in self._threads:
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join()

    def _serve(self) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident())
        while True:
            with self._next_in_line:
                if (ticket := self._endings.next()) is None:
                    return
                if self._running is not None:
                    _await_end_or_sleep(*self._running)
                self._running = (ended := threading.Event(), clock)
            try:
                _finish(*self._watched.pop(ticket))
            except Exception:
                _log.exception("the callback of an asynchronous call raised")
            finally:
                ended.set()


def is_in_callback() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def _await_end_or_sleep(ended: threading.Event, clock: int) -> None:
    used = None
    while not ended.is_set() and used != (used := time.clock_gettime_ns(clock)):
        ended.wait(_LONGEST_SLEEP)


def _finish(work: _core.Work, callback: Callback) -> None:
    try:
        work.wait()
    except Error as error:
        callback(error)
    else:
        callback(None)


def _settle(
    future: "torch.futures.Future[list[torch.Tensor]]",
    tensors: list[torch.Tensor],
    error: Error | None,
) -> None:
    if error is None:
        future.set_result(tensors)
    else:
        future.set_exception(error)  # type: ignore[arg-type]
