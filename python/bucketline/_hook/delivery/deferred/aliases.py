"""Tells whether something holds a way to a tensor's memory that no guard would see.

Each check compares a count of references with the number that torch itself holds. If a later torch
holds more, less is deferred and nothing goes wrong.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

# sys.getrefcount counts its own argument, and the variable that is passed.
_OF_THE_QUESTION = 2
# The tensor, and the storage's Python object.
_OF_AN_OWN_STORAGE = 2


def is_parameter_aliased(parameter: torch.Tensor, holders: int) -> bool:
    """As by `p.data`, a kept `state_dict()`, TorchScript or another process."""
    storage = parameter.untyped_storage()
    return (
        _holders(parameter) > holders
        or torch._C._storage_Use_Count(storage._cdata) > _OF_AN_OWN_STORAGE
        or (parameter.is_cpu and storage.is_shared())
    )


def is_gradient_held(parameter: torch.Tensor, *, is_bucket_view: bool) -> bool:
    """The parameter must not be guarded."""
    gradient = parameter.grad
    if gradient is None:
        return False
    return (
        sys.getrefcount(gradient) > _OF_THE_QUESTION + _kept_by_torch()
        or _holders(gradient) > (3 if is_bucket_view else 2)
        or (not is_bucket_view and _storage_users(gradient) > _OF_AN_OWN_STORAGE)
    )


def is_bucket_viewed(buffer: torch.Tensor, parameters: int) -> bool:
    """Besides the buffer, DDP keeps two views for each parameter, and the hook one of the whole."""
    return _storage_users(buffer) > _OF_AN_OWN_STORAGE + 2 * parameters + 1


def is_state_held(state: Mapping[Any, dict[str, Any]], parameter: torch.Tensor) -> bool:
    """Whether the optimizer's state for it is known elsewhere, as through a kept `state_dict()`."""
    own = state[parameter]
    if sys.getrefcount(own) > _OF_THE_QUESTION + 1:
        return True
    for value in own.values():
        if isinstance(value, torch.Tensor) and (
            sys.getrefcount(value) > _OF_THE_QUESTION + 1
            or _storage_users(value) > _OF_AN_OWN_STORAGE
        ):
            return True
    return False


def is_state_table_held(optimizer: torch.optim.Optimizer) -> bool:
    table = optimizer.state
    return sys.getrefcount(table) > _OF_THE_QUESTION + 1


_holders: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_use_count"]


def _storage_users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@functools.cache
def _kept_by_torch() -> int:
    """References to a gradient's Python object while C++ holds the tensor. Versions differ."""
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    gradient = parameter.grad
    return sys.getrefcount(gradient) - _OF_THE_QUESTION
