"""Tells whether a tensor's memory can be reached without its Python object, which a lock guards.

A view holds the storage, and TorchScript or a retained graph holds the C++ tensor. Both show in
torch's use counts. What those are when nobody else holds on is measured on a tiny DDP module.
"""

import functools
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.delivery.deferred import torch_internals, worker
from bucketline._hook.delivery.deferred.torch_internals import use_counts

Counts = tuple[int, int]  # of the tensor, and of its storage
_STEPS_UNTIL_BUCKETS_ARE_FINAL = 3
_ProcessGroup: Any = dist.ProcessGroup  # whose stubs do not allow for a subclass
_IS_BORROWED: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


class UsualCounts(NamedTuple):
    tensor: Counts
    parameter: Counts
    gradient: Counts  # that is alone in its bucket
    per_neighbor: int  # what each other gradient in the bucket adds, if they share a storage

    def of_gradient(self, neighbors: int) -> Counts:
        return self.gradient[0], self.gradient[1] + self.per_neighbor * neighbors


def are_aliased(tensors: Iterable[torch.Tensor], usual: Iterable[Counts]) -> list[bool]:
    """Memory that is shared, or borrowed from NumPy or the like, always counts as aliased."""
    mapped_files, answers = functools.cache(_mapped_files), []
    for tensor, most in zip(tensors, usual, strict=False):
        storage = tensor.untyped_storage()
        holders, views = use_counts(tensor, storage)
        is_aliased = holders > most[0] or views > most[1] or (tensor.is_cpu and storage.is_shared())
        if not is_aliased and not storage.resizable():
            if storage not in _IS_BORROWED:
                # Pretrained weights often lie in a private mapping of their file.
                is_own = torch_internals.is_allocated_by_torch(tensor) or any(
                    storage.data_ptr() in each for each in mapped_files()
                )
                _IS_BORROWED[storage] = not is_own
            is_aliased = _IS_BORROWED[storage]
        answers.append(is_aliased)
    return answers


def _mapped_files() -> list[range]:
    """The addresses of this process's private, writable mappings of files."""
    rows = map(str.split, Path("/proc/self/maps").read_text(errors="replace").splitlines())
    bounds = (row[0].split("-") for row in rows if row[1] == "rw-p" and row[4] != "0")
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]


def usual_counts(ddp: DistributedDataParallel) -> UsualCounts:
    return _measured(ddp.static_graph, ddp.find_unused_parameters, ddp.gradient_as_bucket_view)


@functools.cache
def _measured(static_graph: bool, finds_unused: bool, are_views: bool) -> UsualCounts:
    def counts(tensor: Any) -> Counts:
        return use_counts(tensor, tensor.untyped_storage())

    @torch.enable_grad()
    def measure() -> UsualCounts:
        ddp = DistributedDataParallel(
            model := _Probe(has_unused=finds_unused),
            process_group=_OneRank(0, 1),
            init_sync=False,
            static_graph=static_graph,
            find_unused_parameters=finds_unused,
            gradient_as_bucket_view=are_views,
        )
        for _ in range(_STEPS_UNTIL_BUCKETS_ARE_FINAL):
            ddp(None).backward()
        alone, paired = counts(model.used[0].grad), counts(model.used[1].grad)
        gradient = alone[0], alone[1] + are_views  # the hook keeps one view of each bucket
        tensor, parameter = counts(torch.empty(1)), counts(model.used[0])
        return UsualCounts(tensor, parameter, gradient, paired[1] - alone[1])

    return worker.run(measure)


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


class _OneRank(_ProcessGroup):  # type: ignore[misc]
    def allreduce(self, tensors: Any, *_: Any, **__: Any) -> Any:
        return torch_internals.completed_work(tensors)

    broadcast = allreduce
