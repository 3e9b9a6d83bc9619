"""Tells whether a tensor's memory can be reached without its Python object, which a lock guards.

A view holds the storage, and TorchScript or a retained graph holds the C++ tensor. Both show in
torch's use counts. What those are when nobody else holds on is measured on a tiny DDP module.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.delivery.deferred import worker

Counts = tuple[int, int]  # of the tensor, and of its storage
_STEPS_UNTIL_BUCKETS_ARE_FINAL = 3
_holders: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_use_count"]
_ProcessGroup: Any = dist.ProcessGroup


class Usual(NamedTuple):
    tensor: Counts
    parameter: Counts
    gradient: Counts  # that is alone in its bucket
    per_neighbour: int  # what each other gradient in the bucket adds, if they share a storage
    are_views: bool

    def of_gradient(self, neighbours: int) -> Counts:
        """The hook keeps one view of each bucket."""
        holders, views = self.gradient
        return holders, views + self.per_neighbour * neighbours + self.are_views


def is_aliased(tensor: torch.Tensor, storage: torch.UntypedStorage, usual: Counts) -> bool:
    return (
        _holders(tensor) > usual[0]
        or torch._C._storage_Use_Count(storage._cdata) > usual[1]
        or (storage.is_shared() and tensor.is_cpu)
    )


def usual_counts(ddp: DistributedDataParallel) -> Usual:
    return _measured(ddp.static_graph, ddp.find_unused_parameters, ddp.gradient_as_bucket_view)


@functools.cache
def _measured(*mode: bool) -> Usual:
    return worker.run(lambda: _measure(*mode))


def _measure(static_graph: bool, finds_unused: bool, are_views: bool) -> Usual:
    model = _Probe(has_unused=finds_unused)
    with torch.enable_grad():
        ddp = DistributedDataParallel(
            model,
            process_group=_Alone(0, 1),
            init_sync=False,
            static_graph=static_graph,
            find_unused_parameters=finds_unused,
            gradient_as_bucket_view=are_views,
        )
        for _ in range(_STEPS_UNTIL_BUCKETS_ARE_FINAL):
            ddp(None).backward()
    alone, paired = (_counts(each.grad) for each in model.used[:2])
    tensor, parameter = _counts(torch.empty(1)), _counts(model.used[0])
    return Usual(tensor, parameter, alone, paired[1] - alone[1], are_views)


def _counts(tensor: torch.Tensor) -> Counts:
    storage = tensor.untyped_storage()
    return _holders(tensor), torch._C._storage_Use_Count(storage._cdata)


class _Probe(torch.nn.Module):
    """Its dtypes give it a bucket of one parameter and a bucket of two."""

    def __init__(self, *, has_unused: bool) -> None:
        super().__init__()
        dtypes = (torch.float32, torch.float64, torch.float64)
        self.used = torch.nn.ParameterList(torch.zeros(1, dtype=each) for each in dtypes)
        if has_unused:  # or DDP would advise the user not to look for any
            self.unused = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))

    def forward(self, _: None) -> torch.Tensor:
        return torch.cat(list(self.used)).sum()


class _Alone(_ProcessGroup):  # type: ignore[misc]
    def allreduce(self, tensors: Any, *_: Any, **__: Any) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tensors)
        return vars(torch._C._distributed_c10d)["_create_work_from_future"](future)

    broadcast = allreduce
