"""Tells whether a tensor's memory can be reached without its Python object, which a lock guards.

A view holds the storage, and TorchScript or a retained graph holds the C++ tensor. Both show in
torch's use counts. What those are when nobody else holds on is measured on a tiny DDP module.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.delivery.deferred import torch_internals, worker
from bucketline._hook.delivery.deferred.torch_internals import TensorBase, use_counts

Counts = tuple[int, int]  # of the tensor, and of its storage
_STEPS_UNTIL_BUCKETS_ARE_FINAL = 3
_ProcessGroup: Any = dist.ProcessGroup  # whose stubs do not allow for a subclass
_IS_BORROWED: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


class UsualCounts(NamedTuple):
    tensor: Counts
    parameter: Counts
    gradient: Counts  # that is alone in its bucket
    per_neighbor: int  # what each other gradient in the bucket adds, if they share a storage


def with_storages(tensors: list[Any]) -> list[Any]:
    """A storage's Python object needs a lock too, since no use count shows who keeps it."""
    return [*tensors, *map(TensorBase.untyped_storage, tensors)]


def has_alias(tensors: list[Any], usual: Counts, more_views: Iterable[int] = ()) -> bool:
    """Whether any of them has one. Memory that is shared or borrowed counts as aliased."""
    storages = list(map(TensorBase.untyped_storage, tensors))
    holders, views = use_counts(tensors, storages)
    views = map(operator.sub, views, itertools.chain(more_views, itertools.repeat(0)))
    return (
        _is_any_borrowed(storages)
        or max(holders, default=0) > usual[0]
        or max(views, default=0) > usual[1]
        or torch_internals.is_any_shared(tensors, storages)
    )


def _is_any_borrowed(storages: list[torch.UntypedStorage]) -> bool:
    """From NumPy or the like, whose own object no use count shows."""
    fixed = list(itertools.filterfalse(torch.UntypedStorage.resizable, storages))
    if new := [each for each in fixed if each not in _IS_BORROWED]:
        loaded = _mappings_of_closed_files()
        for each in new:
            is_loaded = any(each.data_ptr() in addresses for addresses in loaded)
            _IS_BORROWED[each] = not is_loaded and not torch_internals.is_allocated_by_torch(each)
    return any(map(_IS_BORROWED.get, fixed))


def _mappings_of_closed_files() -> list[range]:
    """Torch and safetensors leave loaded weights in a private mapping, and close the file.

    An `np.memmap` or an `mmap` keeps its file open for as long as it lives.
    """
    open_files = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            open_files.add(bytes(descriptor.readlink()))
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, rights, _, _, inode, *path = line.split(maxsplit=5)
        if rights == b"rw-p" and int(inode) and open_files.isdisjoint(path):
            mappings.append(range(*(int(each, 16) for each in bounds.split(b"-"))))
    return mappings


def usual_counts(ddp: DistributedDataParallel) -> UsualCounts:
    return _measured(ddp.static_graph, ddp.find_unused_parameters, ddp.gradient_as_bucket_view)


@functools.cache
def _measured(static_graph: bool, finds_unused: bool, are_views: bool) -> UsualCounts:
    def counts(tensor: Any) -> Counts:
        (holders,), (views,) = use_counts([tensor], [tensor.untyped_storage()])
        return holders, views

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
