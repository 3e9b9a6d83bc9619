"""Acts on asynchronous calls as they end, without anyone having to wait for them."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bucketline import _core, _streams
from bucketline._errors import Error

_log = logging.getLogger("bucketline")

# Gets the call's failure, if it failed.
Callback = Callable[[Error | None], object]

_THREAD_NAME = "bucketline-futures"
# A thread that waits for one of our calls wakes several times in this many seconds.
_LONGEST_SLEEP = 0.2
# A sleep is counted in so many looks, since a pause of the whole process spans only one.
_LOOKS = 4


class Completer:
    """Runs callbacks on threads of its own, since the engine's threads never take the GIL.

    Callbacks run one after another, so that the calls which they start have the same order on all
    ranks. But one that falls asleep may be waiting for the next, as Gloo allows.
    """

    def __init__(self, completions: _core.CompletionQueue) -> None:
        self._completions = completions
        self._tickets = itertools.count(1)
        self._watched: dict[int, tuple[_core.Work, Callback]] = {}
        self._servers: list[threading.Thread] = []  # only the newest takes further calls
        self._calling_back: dict[threading.Thread, int] = {}  # with each one's CPU clock
        self._watchdog = threading.Thread(None, self._replace_sleepers, _THREAD_NAME, daemon=True)
        self._starting = threading.Lock()

    def when_done(self, work: _core.Work, callback: Callback) -> None:
        # A callback that starts a collective may go on to wait for its future, as PowerSGD's do.
        # A transfer cannot be awaited here, since its match may depend on what the callback does.
        if threading.current_thread() in self._calling_back and not _core.is_transfer(work):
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
            if self._watchdog.ident is None:
                self._start_server()
                self._watchdog.start()

    def future_of(
        self, work: _core.Work, tensors: list[torch.Tensor]
    ) -> "torch.futures.Future[list[torch.Tensor]]":
        if _core.is_on_gpu(work):
            return future_on_gpu([work], tensors)
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        self.when_done(work, partial(_settle, future, tensors))
        return future

    def join(self) -> None:
        """Once the dispatcher is closed, waits for the last callbacks."""
        if self._watchdog.ident is not None and threading.current_thread() not in self._servers:
            self._watchdog.join()
            for server in self._servers:
                server.join()

    def _start_server(self) -> None:
        server = threading.Thread(None, self._serve, _THREAD_NAME, daemon=True)
        self._servers = [*filter(threading.Thread.is_alive, self._servers), server]
        server.start()

    def _serve(self) -> None:
        thread = threading.current_thread()
        clock = time.pthread_getcpuclockid(threading.get_ident())
        while thread is self._servers[-1] and (ticket := self._completions.next()) is not None:
            self._calling_back[thread] = clock
            try:
                _finish(*self._watched.pop(ticket))
            except Exception:
                _log.exception("the callback of an asynchronous call raised")
            finally:
                del self._calling_back[thread]

    def _replace_sleepers(self) -> None:
        used, idle_looks = None, 0
        while (server := self._servers[-1]).is_alive():
            clock = self._calling_back.get(server) if self._watched else None
            before, used = used, None if clock is None else time.clock_gettime_ns(clock)
            idle_looks = idle_looks + 1 if used is not None and used == before else 0
            if idle_looks == _LOOKS:
                self._start_server()
            self._servers[-1].join(_LONGEST_SLEEP / (1 if used is None else _LOOKS))


def future_on_gpu(works: Sequence[_core.Work], results: list[Any]) -> "torch.futures.Future[Any]":
    """As with NCCL, it is done at once, and makes the stream of whoever uses it wait instead."""
    tensors = filter(torch.is_tensor, tree_leaves(results))
    device = next((each.device for each in tensors if _streams.is_gpu(each.device)), None)
    future: torch.futures.Future[Any] = torch.futures.Future(
        devices=device and _streams.devices_of_future(device)
    )
    with contextlib.ExitStack() as stack:
        # A future orders streams only through its tensors. Without any, the caller's stream waits.
        if device is not None:
            (side := _streams.new(device)).wait_stream(_streams.current(device))
            stack.enter_context(_streams.using(side))
        for work in works:
            work.wait()
        future.set_result(results)
    return future


def is_in_callback() -> bool:
    return threading.current_thread().name == _THREAD_NAME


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
