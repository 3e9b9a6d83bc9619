"""The ProcessGroup that torch.distributed gets."""

import operator
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from bucketline._backend import dispatch, versions
from bucketline._backend.collectives import NAME, Backend
from bucketline._comm.tracers import is_intercepting

COLLECTIVES = """
    allreduce allreduce_coalesced broadcast reduce allgather allgather_coalesced all_gather_single
    all_gather_single_coalesced reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    gather gather_single scatter alltoall all_to_all_single barrier monitored_barrier send recv
    recv_anysource""".split()  # noqa: SIM905
_AS_IN_BACKEND = """
    options set_timeout abort shutdown start_coalescing end_coalescing _start_coalescing
    _end_coalescing _get_sequence_number_for_group""".split()  # noqa: SIM905
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _DispatchedGroup(dist.ProcessGroup):
    """A group around a Backend. The collectives that it inherits go through the dispatcher."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.context.rank, backend.context.world_size)  # type: ignore[call-arg]
        self.backend = backend
        inner = backend if versions.HAS_PYTHON_BACKENDS else None
        for kind in dispatch.DEVICES:
            self._register_backend(torch.device(kind), _CUSTOM, inner)
        self._set_default_backend(_CUSTOM)

    @versions.untraced
    def getBackendName(self) -> str:
        return NAME

    @versions.untraced
    def getGroupName(self) -> str:
        return self.backend.group_name

    def setGroupName(self, name: str) -> None:
        self.backend.group_name = name

    def get_group_store(self) -> dist.Store:
        return self.backend.store


class ProcessGroupBucketline(_DispatchedGroup):
    """Has a method for each of the Backend's collectives, added below."""

    __module__ = "bucketline"

    # What torch asks of `_get_backend`'s result.
    supports_splitting = True
    supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        # Our own inherited methods would call the overrides again.
        self._twin = _DispatchedGroup(backend)
        self.context = backend.context
        self.context.gpu.check_use = partial(_refuse_other_backends_gpu, weakref.ref(self))
        vars(self).update({name: getattr(backend, name) for name in _AS_IN_BACKEND})

    def _get_backend(self, device: torch.device) -> Any:
        return (
            self
            if torch.device(device).type in dispatch.DEVICES
            else dispatch.refuse_device(device)
        )

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The ranks are connected already, and a split needs only its members."""

    perform_nocolor_split = eager_connect_single_device

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroupBucketline | None":
        members = [operator.index(rank) for rank in ranks]
        name: Any = group_name or f"{self.group_name}:split:{members}"
        options = versions.BackendOptions(NAME, timeout or self.backend.options._timeout)
        backend = self.backend.split(dist.PrefixStore(name, self.backend.store), members, options)
        if group := backend and ProcessGroupBucketline(backend):
            group._set_group_name(name)
            group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group or None

    def merge_remote_group(self, *arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError(f"the {NAME} backend cannot merge groups; use new_group()")

    def __repr__(self) -> str:
        return f"<{NAME} process group: rank {self.rank()} of {self.size()}>"


def _refuse_other_backends_gpu(group: Callable[[], Any]) -> None:
    """Before 2.14, torch drops the second backend of a group without a word."""
    asked = dist.distributed_c10d._world.pg_backend_config.get(group(), "")
    if "cuda:" in asked and f"cuda:{NAME}" not in asked:
        raise RuntimeError(
            f'"{asked}" works from torch 2.14. Before that, initialise torch with the CUDA '
            f'backend, and call new_group(backend="{NAME}") for the CPU tensors'
        )


def _are_plain(values: Sequence[Any]) -> bool:
    """Whether torch would have nothing to convert or unwrap."""
    for value in values:
        if type(value) in _PLAIN_TENSORS:
            if not (value.is_cpu or value.is_cuda):
                return False
        elif type(value) is not int and not (type(value) is list and _are_plain(value)):
            return False
    return True


def _method(name: str) -> Callable[..., Any]:
    """Skips the dispatcher, which costs more than a small call, unless the call needs it."""
    run = versions.untraced(getattr(Backend, name))
    count, has_options = run.__code__.co_argcount - 1, "opts" in run.__annotations__

    @versions.untraced
    def method(self: ProcessGroupBucketline, *values: Any, **named: Any) -> Any:
        if "opts" in named and len(values) == count - 1:
            values += (named.pop("opts"),)
        if (
            len(values) == count
            and not named
            # Torch's short forms, such as broadcast(tensor, root), end with something else.
            and (not has_options or hasattr(type(values[-1]), "asyncOp"))
            and _are_plain(values[:-1] if has_options else values)
            and not is_intercepting()
            and not versions.graphs_may_await_calls()
        ):
            return run(self.backend, *values)
        return dispatch.call(self._twin, name, values, named)

    return method


for _name in COLLECTIVES:
    setattr(ProcessGroupBucketline, _name, _method(_name))
for _alias, _name in versions.ALIASES.items():
    setattr(ProcessGroupBucketline, _alias, getattr(ProcessGroupBucketline, _name))
