"""Acts on asynchronous calls as they end, without anyone having to wait for them."""

import itertools
import logging
import threading
from collections.abc import Callable
from functools import partial

import torch

from bucketline import _core
from bucketline._errors import Error

_log = logging.getLogger("bucketline")

# Gets the call's failure, if it failed.
Callback = Callable[[Error | None], object]


class Completer:
    """Runs callbacks on a thread of its own, since the engine's threads never take the GIL."""

    def __init__(self, endings: _core.Endings) -> None:
        self._endings = endings
        self._tickets = itertools.count(1)
        self._watched: dict[int, tuple[_core.Work, Callback]] = {}
        self._thread = threading.Thread(target=self._serve, name="bucketline-futures", daemon=True)
        self._starting = threading.Lock()

    def when_done(self, work: _core.Work, callback: Callback) -> None:
        # A callback that starts a collective may go on to wait for its future, as PowerSGD's do.
        # A transfer cannot be awaited here, since its match may depend on what the callback does.
        if threading.current_thread() is self._thread and not _core.is_transfer(work):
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
            if self._thread.ident is None:
                self._thread.start()

    def future_of(
        self, work: _core.Work, tensors: list[torch.Tensor]
    ) -> "torch.futures.Future[list[torch.Tensor]]":
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        self.when_done(work, partial(_settle, future, tensors))
        return future

    def join(self) -> None:
        """Once the dispatcher is closed, waits for the last callbacks."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while (ticket := self._endings.next()) is not None:
            try:
                _finish(*self._watched.pop(ticket))
            except Exception:
                _log.exception("the callback of an asynchronous call raised")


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
