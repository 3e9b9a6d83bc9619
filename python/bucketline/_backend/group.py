"""The ProcessGroup that torch.distributed gets."""

import contextlib
import sys
import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from _bucketline_entry import NAME
from bucketline._backend import operators, versions
from bucketline._backend.collectives import Collectives
from bucketline._backend.failures import RELAY
from bucketline._backend.work import Work
from bucketline._comm.context import Context, is_orderly
from bucketline._errors import Error

_CPU = torch.device("cpu")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Group(operators.Dispatched):
    """Has a method for each of `Collectives`, added below."""

    __module__ = "bucketline"

    # What torch asks of `_get_backend`'s result.
    supports_coalescing = supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        timeout: timedelta,
        job_ranks: Sequence[int],
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self.context = Context(
            self,
            lanes=1,
            transport="auto",
            timeout=timeout,
            job_ranks=job_ranks or range(size),
            relay=RELAY,
        )
        self.options = types.SimpleNamespace(backend=NAME, _timeout=timeout)
        operators.install_kernels()
        # Our own inherited methods would only call the overrides again.
        self._twin = operators.Dispatched(rank, size)  # type: ignore[call-arg]
        collectives = Collectives(self.context)
        placeholder = versions.placeholder_backend(rank, size)
        for group in (self, self._twin):
            group.collectives = collectives
            group._register_backend(_CPU, dist.ProcessGroup.BackendType.CUSTOM, placeholder)
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)

    @versions.untraced
    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        """Not the placeholder, whose sends and receives do nothing."""
        return self if torch.device(device).type == "cpu" else super()._get_backend(device)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self.context.set_timeout(timeout.total_seconds())
        self.options._timeout = timeout

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.collectives.monitored_barrier(timeout)

    @versions.untraced
    def _start_coalescing(self, device: torch.device) -> None:
        self.collectives.start_batch()

    @versions.untraced
    def _end_coalescing(self, device: torch.device) -> Work:
        return self.collectives.end_batch()

    def abort(self) -> None:
        self.context.abort("it aborted the process group")
        self.context.close(Error("the process group was aborted"))

    def shutdown(self) -> None:
        """Waits for pending collectives, but not for a send or receive that nobody may match."""
        if is_orderly(cause := sys.exc_info()[1]):
            if self.collectives.last_started is not None:
                with contextlib.suppress(Error):
                    self.collectives.last_started.wait()
            # Telling the others would fail a collective that they are just finishing.
            if self.context.is_busy:
                self.context.withdraw(Error("the process group was destroyed"))
        self.context.close(cause)

    def __repr__(self) -> str:
        return f"<{NAME} process group: rank {self.rank()} of {self.size()}>"


def _are_plain(values: Sequence[Any]) -> bool:
    for value in values:
        if type(value) in _PLAIN_TENSORS:
            if not value.is_cpu:
                return False
        elif isinstance(value, list | tuple):
            if not _are_plain(value):
                return False
        elif isinstance(value, torch.Tensor):
            return False
    return True


def _method(name: str) -> Callable[..., Any]:
    """Takes the short way if the call is in full, and nothing listens in the dispatcher."""
    run = getattr(Collectives, name)
    count = run.__code__.co_argcount - 1
    takes_options = "opts" in run.__annotations__
    inherited = versions.own_name(name)

    @versions.untraced
    def method(self: Group, *values: Any, **named: Any) -> Any:
        if "opts" in named:
            values += (named.pop("opts"),)
        if (
            len(values) == count
            and not named
            and (not takes_options or hasattr(values[-1], "asyncOp"))
            and not versions.count_dispatch_modes()
            and not versions.graphs_may_await_calls()
            and _are_plain(values)
        ):
            return run(self.collectives, *values)
        token = operators.original_op.set(getattr(values[-1], "reduceOp", None) if values else None)
        try:
            return getattr(self._twin, inherited)(*values, **named)
        finally:
            operators.original_op.reset(token)

    return method


for _name in set(operators.METHODS.values()) - {"monitored_barrier"}:
    setattr(Group, _name, _method(_name))
for _alias, _name in versions.ALIASES.items():
    setattr(Group, _alias, getattr(Group, _name))
