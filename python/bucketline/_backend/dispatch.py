"""Takes a call through torch's dispatcher, as Gloo's calls go.

There torch converts the arguments, modes and tracers see the call, and subclasses and transforms
unwrap their tensors. From 2.14 torch's kernel then calls our Backend. Before that it cannot, so a
dispatch mode of ours catches the operator for the length of the call.
"""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bucketline._backend import versions
from bucketline._backend.collectives import NAME, STARTED
from bucketline._backend.work import Work
from bucketline._comm.tracers import is_recording

DEVICES = ("cpu", "cuda")
_POSITIONAL_EXTRAS = ("output_split_sizes", "input_split_sizes", "src", "dst", "tag")


def call(group: Any, method: str, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """`group` has torch's own `method`, and our `backend`."""
    for tensor in filter(torch.is_tensor, tree_leaves(values[:1])):
        if tensor.device.type not in (*DEVICES, "meta") and not isinstance(tensor, FakeTensor):
            refuse_device(tensor.device)
        if method != "send" and (tensor.is_neg() or tensor.is_conj()):
            raise ValueError("torch would write to a copy; call resolve_neg() or resolve_conj()")
    catcher = None if versions.HAS_PYTHON_BACKENDS else _Catcher(group, *values, *named.values())
    token = STARTED.set(started := list[Work]())
    try:
        if catcher:
            versions.restack_modes(lambda users: [catcher, *users])
        torchs = getattr(group, versions.own_name(method))(*values, **named)
    finally:
        if catcher:
            versions.restack_modes(lambda modes: [mode for mode in modes if mode is not catcher])
        STARTED.reset(token)
    if not started:
        return torchs
    # Torch's wrapper around our Work would forward only some of its methods.
    work = Work.joint(group.backend.context, started)
    work.registered = torchs if versions.graphs_may_await_calls() else None
    return work


def refuse_device(device: object) -> NoReturn:
    raise RuntimeError(
        f"the {NAME} backend serves CPU and CUDA tensors only; got {device}. Make a group with "
        "that device's own backend for them"
    )


class _Catcher(TorchDispatchMode):
    def __init__(self, group: Any, *values: object) -> None:
        if is_recording():
            raise RuntimeError(
                f"before torch 2.14, a traced graph cannot hold this call of the {NAME} backend. "
                "Use torch.distributed's functional collectives, or a newer torch"
            )
        super().__init__()  # type: ignore[no-untyped-call]
        self._group = group
        # An operator shows only the kind of a ReduceOp, and not the factor of a PREMUL_SUM.
        ops = (getattr(value, "reduceOp", value) for value in values)
        self._op = next((op for op in ops if type(op) is dist.ReduceOp), None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `untraced` does that without importing the compiler

    @versions.untraced
    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {argument.name: argument.default_value for argument in func._schema.arguments}
        named.update(zip(named, args, strict=False))
        is_ours = func.namespace == "c10d" and "process_group" in named
        if not is_ours or versions.count_dispatch_modes():  # FakeTensorMode comes after us
            return func(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor for kind in kinds):
            return NotImplemented  # the subclass unwraps its tensors, and comes back
        tensors = args[: list(named).index("process_group")]
        is_ours = dist.ProcessGroup.unbox(named["process_group"]) is self._group
        if not is_ours or any(tensor.is_meta for tensor in tree_leaves(tensors)):
            return func(*args)
        values = [] if "device_ids" in named else [*tensors]  # a barrier's tensor is a dummy
        values += [named[name] for name in _POSITIONAL_EXTRAS if name in named]
        values += [] if "tag" in named else [self._options(named)]
        work = getattr(self._group.backend, versions.method_for(func._opname))(*values)
        boxed = work and work.boxed()
        return (args[0], boxed) if len(func._schema.returns) == 2 else boxed

    def _options(self, named: dict[str, Any]) -> object:
        opts = SimpleNamespace(rootRank=named.get("root_rank"), asyncOp=named.get("async_op"))
        opts.timeout = timedelta(milliseconds=named.get("timeout", -1))
        if (op := named.get("reduce_op")) is not None:
            opts.reduceOp = self._op or dist.ReduceOp(dist.ReduceOp.RedOpType(op.op()))
        return opts
