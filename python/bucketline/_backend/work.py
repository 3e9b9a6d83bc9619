"""The handle that torch.distributed returns for a call."""

import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from bucketline import _core
from bucketline._backend.versions import CallbackWork, untraced
from bucketline._comm.completer import future_on_gpu, is_in_callback
from bucketline._comm.context import Context
from bucketline._errors import Error

# Tensors, or lists of them. A function puts off making them until somebody asks.
Results = list[Any] | Callable[[], list[Any]]

_SHORTEST_WAIT = 1e-3


class Work(dist.Work):
    """Ends when all of its `parts` have. A blocking call has none left."""

    # What stands for this call in torch's list of those that a graph may have to wait for.
    registered: dist.Work | None = None
    _future: Any = None
    _after_callbacks: Any = None

    def __init__(self, context: Context, parts: Sequence[_core.Work], results: Results) -> None:
        dist.Work.__init__(self)
        self._context = context
        self._parts = parts
        self._results = results.copy().copy if isinstance(results, list) else results

    @classmethod
    def joint(cls, context: Context, works: Sequence["Work"]) -> "Work":
        parts = [part for work in works for part in work._parts]
        return cls(context, parts, lambda: [each for work in works for each in work._results()])

    @untraced
    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """No `timeout`, or torch's zero, leaves it to the group's."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = time.monotonic() + seconds if seconds and seconds > 0 else None
        try:
            for part in self._parts:
                part.wait(deadline and max(deadline - time.monotonic(), _SHORTEST_WAIT))
        finally:
            # As with Gloo, the future is done afterwards, and its callbacks have run.
            if self._after_callbacks and self._has_ended() and not is_in_callback():
                self._after_callbacks.wait()
        if self.registered is not None:
            self.registered.synchronize()  # takes it off the list
        return True

    def is_completed(self) -> bool:
        """As with Gloo, a call that failed is complete too, and `wait` raises."""
        return self._has_ended() and (not self._future or self._future.done() or is_in_callback())

    def _has_ended(self) -> bool:
        try:
            return all(part.is_completed() for part in self._parts)
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            for part in self._parts:
                part.is_completed()
        except Error as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results()

    def _source_rank(self) -> int:
        if not self._parts:
            raise RuntimeError("only a receive has a source rank")
        self.wait()
        return _core.source_of(self._parts[0])

    source_rank = _source_rank

    def boxed(self) -> torch.ScriptObject:
        """C++ would not keep the Python half of this object alive."""
        return CallbackWork(self.wait).boxed()  # type: ignore[no-any-return]

    @untraced
    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None and self._is_on_a_stream():
            self._future = future_on_gpu(self._parts, self._results())
        if self._future is None:
            # DDP's C++ takes the value of `set_exception` for tensors and crashes. It understands
            # the failure of a callback.
            outcome: torch.futures.Future[Error | None] = torch.futures.Future()
            self._future = outcome.then(functools.partial(_deliver, self._results()))
            after_callbacks = outcome.then(id)
            self._settle_from(0, outcome, None)
            self._after_callbacks = after_callbacks
        return self._future  # type: ignore[no-any-return]

    def _is_on_a_stream(self) -> bool:
        if self._parts:
            return any(map(_core.is_on_gpu, self._parts))
        return any(each.is_cuda for each in tree_leaves(self._results()))

    @untraced
    def _settle_from(self, index: int, outcome: Any, error: Error | None) -> None:
        if error is not None or index == len(self._parts):
            outcome.set_result(error)
        else:
            proceed = functools.partial(self._settle_from, index + 1, outcome)
            self._context.when_done(self._parts[index], proceed)


@untraced
def _deliver(results: list[torch.Tensor], outcome: Any) -> list[torch.Tensor]:
    if (error := outcome.value()) is not None:
        raise error
    return results
