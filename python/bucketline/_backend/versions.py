"""All that differs between versions of torch, or leans on its private parts."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch.utils import _python_dispatch as modes

_Function = TypeVar("_Function", bound=Callable[..., Any])

# From 2.14, torch's kernels can call a Backend that is written in Python.
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
TorchBackend: Any = c10d.Backend if HAS_PYTHON_BACKENDS else object
BackendOptions: Any = c10d.Backend.Options
CallbackWork: Any = c10d.PythonCallbackWork

# Other names by which some version calls a method.
ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "gather_into_tensor": "gather_single",
    "recv_any_source": "recv_anysource",
}

count_dispatch_modes = torch._C._len_torch_dispatch_stack
graphs_may_await_calls = c10d._allow_inflight_collective_as_graph_input


def own_name(method: str) -> str:
    """What this torch's ProcessGroup calls a method of ours."""
    names = [method, *(alias for alias, name in ALIASES.items() if name == method)]
    return next((name for name in names if hasattr(dist.ProcessGroup, name)), method)


def method_for(operator: str) -> str:
    """Of one in `torch.ops.c10d`."""
    return ALIASES.get(operator.rstrip("_"), operator.rstrip("_"))


def has_other_backends(description: Any) -> bool:
    """Before 2.14, torch does not show a backend the group that it is made for."""
    if not HAS_PYTHON_BACKENDS:
        return False
    if torch.device("cpu") in description.process_group._device_types:
        raise ValueError('Bucketline must serve the CPU tensors too; write just "bucketline"')
    return bool(description.process_group.name() != "custom")


def untraced(function: _Function) -> _Function:
    """Keeps dynamo out when a compiled module's C++ calls back.

    Unlike `torch.compiler.disable`, it costs a call nothing and does not import the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def restack_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """Changes this thread's dispatch modes, of which the first is the last to get an operator."""
    for mode in change([modes._pop_mode() for _ in range(count_dispatch_modes())][::-1]):
        modes._push_mode(mode)
