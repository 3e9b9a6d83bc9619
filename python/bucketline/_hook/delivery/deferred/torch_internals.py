"""The private names of torch that deferring needs. tests/hook/delivery/deferred pins each."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._dynamo.eval_frame import skip_code
from torch.multiprocessing import reductions
from torch.optim import optimizer as optimizers
from torch.utils import _foreach_utils, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

TensorBase: Any = torch._C.TensorBase
StorageBase: Any = torch._C.StorageBase
without_torch_functions = torch._C.DisableTorchFunctionSubclass
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_  # what GradScaler calls
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
_address_of = operator.attrgetter("_cdata")  # of a storage's C++ object
# Only torch's builds for GPUs have it.
_forbid_pointers = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
CAN_FORBID_POINTERS = _forbid_pointers is not None
# Without that, `x.data = tensor` would copy a null pointer. Torch refuses it for another backend.
_BACKEND: Any = None if CAN_FORBID_POINTERS else torch.device("meta")


def new_class(name: str, base: type, members: dict[str, Any]) -> type:
    """Skips the metaclass's `__init__`, which refuses a TensorBase that is no `torch.Tensor`."""
    return type.__new__(type(base), name, (base,), members)


def skipped_by_compiler(function: _Function) -> _Function:
    """Like `never_compiled` at no cost, but what the function calls may be compiled."""
    skip_code(function.__code__)
    return function


def use_counts(tensors: list[Any], storages: list[Any]) -> tuple[Iterator[int], Iterator[int]]:
    """How many C++ objects hold each tensor, and how many each storage."""
    views = map(torch._C._storage_Use_Count, map(_address_of, storages))
    return map(TensorBase._use_count, tensors), views


def is_any_shared(tensors: list[Any], storages: list[Any]) -> bool:
    """With another process. A GPU's storage always says so, but torch lists those it has sent."""
    on_host = itertools.compress(storages, map(TensorBase.is_cpu.__get__, tensors))
    sent = {each.cdata for each in list(reductions.shared_cache.values())}
    is_sent = bool(sent) and not sent.isdisjoint(map(_address_of, storages))
    return is_sent or any(map(StorageBase.is_shared, on_host))


def is_allocated_by_torch(storage: torch.UntypedStorage) -> bool:
    """Torch can copy on write only what it has allocated itself."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    try:
        torch._lazy_clone(whole)
    except RuntimeError:
        return False
    whole.data_ptr()  # ends the copy on write, and moves nothing
    return True


def remove_memory(tensor: torch.Tensor, message: str) -> None:
    """Where torch can, native code that asks for the pointer gets an error with this message."""
    tensor.untyped_storage().resize_(0)
    if _forbid_pointers:
        _forbid_pointers(tensor.untyped_storage()._cdata, message)


def as_subclass(kind: Any, tensor: torch.Tensor) -> Any:
    """An alias whose `__torch_dispatch__` also runs when C++ code asks for a size or a stride."""
    return TensorBase._make_subclass(
        kind, tensor, dispatch_sizes_strides_policy="sizes", device_for_backend_keys=_BACKEND
    )


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Otherwise torch's clipping goes through tensors of this class one by one."""
    if kind not in _foreach_utils._foreach_supported_types:
        _foreach_utils._foreach_supported_types.append(kind)


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    shared, own = optimizers._global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks
    return [*shared.values(), *own.values()]


def completed_work(tensors: list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors)
    work: dist.Work = vars(torch._C._distributed_c10d)["_create_work_from_future"](future)
    return work
