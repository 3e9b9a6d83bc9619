"""All that differs between torch 2.11 and 2.14, or leans on its private parts."""

import functools
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d

from _bucketline_entry import NAME

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Other names by which some version calls a method.
ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "gather_into_tensor": "gather_single",
    "start_coalescing": "_start_coalescing",
    "end_coalescing": "_end_coalescing",
    "get_backend": "_get_backend",
}

count_dispatch_modes = torch._C._len_torch_dispatch_stack
graphs_may_await_calls = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input


def own_name(method: str) -> str:
    """What this torch's ProcessGroup calls a method of ours."""
    names = [method, *(alias for alias, name in ALIASES.items() if name == method)]
    return next((name for name in names if hasattr(dist.ProcessGroup, name)), method)


def untraced(function: _Function) -> _Function:
    """Keeps dynamo out when a compiled module's C++ calls back.

    Unlike `torch.compiler.disable`, it costs a call nothing and does not import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def placeholder_backend(rank: int, size: int) -> Any:
    """C++ keeps a group's name and devices in a Backend, which Python can subclass only in 2.14."""
    options: Any = FakeProcessGroup.Options()  # type: ignore[call-arg]
    options.error_on_collective = True  # else an operator that we do not know would do nothing
    return FakeProcessGroup._create_internal(rank, size, options)  # type: ignore[call-arg]


def requested_backends() -> dict[str, str]:
    """The backend for each device of the group that is being made. Torch passes on only ours."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_new_process_group_helper":
            return dict(frame.f_locals["backend_config"].get_device_backend_map())
    return {}


@functools.cache
def adapt_torch() -> None:
    if torch.__version__ < "2.14":
        _allow_monitored_barrier()


def _allow_monitored_barrier() -> None:
    """Torch's function refuses every backend that is not called "gloo"."""
    original = distributed_c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        chosen: Any = dist.group.WORLD if group is None else group
        if not hasattr(chosen, "name") or chosen.name() != NAME:
            return original(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return chosen.monitored_barrier(limit, wait_all_ranks)

    for module in (dist, distributed_c10d):
        vars(module)["monitored_barrier"] = monitored_barrier
