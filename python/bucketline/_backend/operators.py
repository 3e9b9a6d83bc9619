"""Serves the calls that pass through torch's dispatcher, as `torch.ops.c10d`.

Tensor subclasses and dispatch modes take that way, and so does C++ that finds no method of ours.
Torch's CPU kernels would hand them to the placeholder backend. Ours take their place once one of
our groups is made, and pass the calls of other groups on.
"""

import contextvars
import functools
import types
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bucketline._backend.collectives import Collectives
from bucketline._backend.versions import untraced

METHODS = {
    "_allgather_base_": "all_gather_single",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "monitored_barrier_": "monitored_barrier",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "scatter_": "scatter",
    "send": "send",
}
_POSITIONAL_EXTRAS = ("output_split_sizes", "input_split_sizes", "src", "dst", "tag")

# PREMUL_SUM loses its factor on the way through the dispatcher, so the caller leaves it here.
original_op: contextvars.ContextVar[Any] = contextvars.ContextVar("original_op", default=None)


class Dispatched(dist.ProcessGroup):
    """A group whose inherited methods go through the dispatcher, and end in `collectives`."""

    collectives: Collectives


@functools.cache
def install_kernels() -> torch.library.Library:
    """For good, since the dispatcher cannot drop a kernel that another thread may be running."""
    library = torch.library.Library("c10d", "IMPL")
    places = [(name, "CPU") for name in METHODS if hasattr(torch.ops.c10d, name)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, key in (*places, ("allreduce_", "SparseCPU")):
            operator = getattr(torch.ops.c10d, name).default
            kernel = _kernel(operator, METHODS[name], torch.library.get_kernel(operator, key))
            library.impl(name, kernel, key, with_keyset=True)
    return library


def _kernel(operator: Any, method: str, torchs_own: Any) -> Callable[..., Any]:
    schema = operator._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    group_at = list(defaults).index("process_group")

    @untraced
    def kernel(keys: Any, *values: Any) -> Any:
        group = dist.ProcessGroup.unbox(values[group_at])
        if not isinstance(group, Dispatched):
            return torchs_own.call_boxed(keys, *values)
        named = defaults | dict(zip(defaults, values, strict=False))
        if method == "monitored_barrier":
            timeout = named["timeout"]
            limit = timedelta(milliseconds=timeout) if timeout >= 0 else None
            return group.collectives.monitored_barrier(limit)
        arguments = [] if method == "barrier" else list(values[:group_at])
        arguments += [named[name] for name in _POSITIONAL_EXTRAS if name in named]
        if "tag" not in named:
            arguments.append(_options(named))
        work = _boxed(getattr(group.collectives, method)(*arguments))
        return (values[0], work) if len(schema.returns) == 2 else work

    return kernel


def _options(named: dict[str, Any]) -> object:
    return types.SimpleNamespace(
        reduceOp=_reduce_op(named["reduce_op"].op()) if "reduce_op" in named else None,
        rootRank=named.get("root_rank"),
        asyncOp=named["async_op"],
        timeout=timedelta(milliseconds=named.get("timeout", -1)),
    )


def _reduce_op(number: int) -> Any:
    if number != dist.ReduceOp.PREMUL_SUM.value:
        return dist.ReduceOp(dist.ReduceOp.RedOpType(number))
    if (op := original_op.get()) is None:
        raise ValueError("PREMUL_SUM needs a function of torch.distributed, such as all_reduce")
    return op


class _Carrier(dist.ProcessGroup):
    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def barrier(self, opts: object) -> dist.Work:  # type: ignore[override]
        return self._work


def _boxed(work: dist.Work) -> torch.ScriptObject:
    """C++ keeps a Work's Python half alive only if a group's method has returned it."""
    return dist.ProcessGroup.barrier(_Carrier(work)).boxed()
