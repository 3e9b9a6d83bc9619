"""The handle that torch.distributed returns for a call."""

import functools
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bucketline import _core
from bucketline._backend.failures import first_cause
from bucketline._backend.versions import untraced
from bucketline._comm.context import Context
from bucketline._errors import Error

_SHORTEST_WAIT = 1e-3


class Work(dist.Work):
    """Ends when all of its `parts` have. A blocking call has none left."""

    def __init__(
        self, context: Context, parts: Sequence[_core.Work], results: list[torch.Tensor]
    ) -> None:
        dist.Work.__init__(self)
        self._context = context
        self._parts = parts
        self._results = results

    @classmethod
    def joint(cls, context: Context, works: Iterable["Work"]) -> "Work":
        parts: list[_core.Work] = []
        results: list[torch.Tensor] = []
        for work in works:
            parts += work._parts
            results += work._results
        return cls(context, parts, results)

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        """No `timeout`, or torch's zero, leaves it to the group's."""
        try:
            if timeout and timeout > timedelta(0):
                deadline = time.monotonic() + timeout.total_seconds()
                for part in self._parts:
                    part.wait(max(deadline - time.monotonic(), _SHORTEST_WAIT))
            else:
                for part in self._parts:
                    part.wait()
        except Error as error:
            raise first_cause(error) from None
        return True

    def is_completed(self) -> bool:
        """As with Gloo, a call that failed is complete too, and `wait` raises."""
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
            return first_cause(error)
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def _source_rank(self) -> int:
        self.wait()
        return Context.source_of(self._parts[0])

    source_rank = _source_rank

    @untraced
    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # DDP's C++ takes the value of `set_exception` for tensors and crashes. It understands the
        # failure of a callback.
        outcome: torch.futures.Future[Error | None] = torch.futures.Future()
        future = outcome.then(functools.partial(_deliver, self._results))
        self._settle_from(0, outcome, None)
        return future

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
        raise first_cause(error)
    return results
