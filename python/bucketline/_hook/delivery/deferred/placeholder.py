"""What `.grad` gives for a gradient on its way: a tensor without memory.

The 2-norm comes from the ranks' shares, and a few changes are noted for later. Anything else waits
and gets the real gradient, so a function that is not known here costs only time.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_map_only

from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.deferred.locks import CURE, METADATA, use

if TYPE_CHECKING:
    from bucketline._hook.delivery.deferred.gradient import PendingGradient
    from bucketline._hook.delivery.deferred.group import PendingGroup

Tensors = list[torch.Tensor]
_NO_MEMORY = f"with overlap_forward=True this gradient has no memory until it has arrived; {CURE}"
# Only torch's builds for GPUs have it.
_forbid_pointers = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_SIZES: dict[Any, Callable[[torch.Tensor], Any]] = {
    getattr(torch.ops.aten, name).default: getattr(torch.Tensor, name.removeprefix("sym_"))
    for name in ("size", "sym_size", "dim", "numel", "sym_numel")
}


class Placeholder(torch.Tensor):
    gradient: torch.Tensor  # the real one
    pending: "PendingGradient | None"  # until the next backward pass
    has_memory: bool
    # Faster than through __torch_function__.
    is_sparse, grad_fn = False, None
    dtype = property(lambda self: self.like.dtype)
    device = property(lambda self: self.like.device)
    like: torch.Tensor

    @staticmethod
    def install(gradient: torch.Tensor, pending: "PendingGradient") -> "Placeholder":
        """In the worker, where torch functions are off. It takes the gradient's place."""
        like = pending.received
        self: Placeholder = torch.Tensor._make_wrapper_subclass(
            Placeholder,
            like.shape,
            like.stride(),
            dtype=like.dtype,
            device=like.device,
            dispatch_sizes_strides_policy="sizes",  # so that C++ waits when it asks for a size
        )
        self.gradient, self.pending, self.like = gradient, pending, like
        if _forbid_pointers:
            _forbid_pointers(self.untyped_storage()._cdata, _NO_MEMORY)
        self.has_memory = True  # for the setter, which checks the size
        pending.parameter.grad = self
        self.has_memory = False
        return self

    def give_memory(self, values: torch.Tensor) -> None:
        self.has_memory, self.like = True, values
        self.data = values

    def awaited(self, cause: str = "reading a gradient") -> torch.Tensor:
        if self.pending is not None:
            self.pending.group.settle(cause)
        gradient: torch.Tensor = use(self.gradient)
        return gradient

    _bucketline_awaited = awaited  # for the C++ core

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        return self.awaited().requires_grad_() if mode else self

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in METADATA:
            return function(args[0].like, *args[1:], **(kwargs or {}))
        if args and (handler := _HANDLERS.get(function)):
            is_one = isinstance(args[0], torch.Tensor)
            results = handler([args[0]] if is_one else args[0], *args[1:], **(kwargs or {}))
            if results is not NotImplemented:
                return results[0] if is_one else results
        return _call_with_real(function, args, kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if question := _SIZES.get(function):
            if args[0].has_memory:
                return question(args[0].like)
            # `data_ptr()` asks for this after it has taken the null pointer.
            if function is torch.ops.aten.numel.default and not _forbid_pointers:
                raise RuntimeError(_NO_MEMORY)
        return _call_with_real(function, args, kwargs)


def _forwarding(name: str) -> property:
    return property(lambda self: getattr(self.awaited(), name))


# Torch shows this name where it refuses a subclass, as `nn.Parameter` does.
Placeholder.__name__ = "Placeholder (whose detach() gives the plain gradient)"
for _name in ("__reduce_ex__", "__deepcopy__", "__repr__", "as_subclass"):
    setattr(Placeholder, _name, _forwarding(_name))


@functools.cache
def introduce_to_torch() -> torch.library.Library:
    _foreach_utils._foreach_supported_types.append(Placeholder)  # or torch clips one by one
    # `x.data = placeholder` asks this, and nothing else, before it takes the memory.
    question, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"

    @never_compiled
    def answer(keys: Any, tensor: torch.Tensor, data: torch.Tensor) -> Any:
        _real(data)
        with torch._C.DisableTorchFunction():
            return question.redispatch(keys.remove(getattr(torch.DispatchKey, key)), tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(question, answer, key, with_keyset=True)
    return library


def _real(tensor: torch.Tensor, cause: str = "reading a gradient") -> torch.Tensor:
    return tensor.awaited(cause) if type(tensor) is Placeholder else tensor


def _call_with_real(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    real_args, real_kwargs = tree_map_only(Placeholder, Placeholder.awaited, (args, kwargs or {}))
    result = function(*real_args, **real_kwargs)
    # After `p.grad /= 2` the placeholder must stay, for the sake of the shared norm.
    return args[0] if args and result is real_args[0] else result


def _pending(tensor: torch.Tensor) -> "PendingGradient | None":
    return tensor.pending if type(tensor) is Placeholder else None


def _sorted(tensors: Tensors) -> "tuple[Tensors, dict[PendingGroup, list[PendingGradient]]]":
    """The ordinary gradients, and the others by group."""
    plain: list[torch.Tensor] = []
    groups: dict[PendingGroup, list[PendingGradient]] = {}
    for tensor in tensors:
        if pending := _pending(tensor):
            groups.setdefault(pending.group, []).append(pending)
        else:
            plain.append(_real(tensor))
    return plain, groups


def _norms(tensors: Tensors, ord: float = 2, *others: Any, dtype: Any = None, **named: Any) -> Any:
    if others or named:
        return NotImplemented
    shared = functools.cache(lambda group: group.norms(dtype))
    norms: dict[int, torch.Tensor] = {}
    for at, pending in enumerate(map(_pending, tensors)):
        if pending and ord == 2 and pending.shares_norm and pending.group.answers_norms:
            norms[at] = pending.norm(shared(pending.group)[pending.index])
    if rest := [at for at in range(len(tensors)) if at not in norms]:
        real = [_real(tensors[at], f"taking a gradient's {ord:g}-norm") for at in rest]
        norms.update(zip(rest, torch._foreach_norm(real, ord, dtype=dtype), strict=True))
    return [norms[at] for at in range(len(tensors))]


def _change(tensors: Tensors, change: Callable[..., Any], factor: Any = None) -> Tensors:
    plain, groups = _sorted(tensors)
    if plain:
        change(plain)
    for group, members in groups.items():
        group.change(members, change, factor)
    return tensors


def _with_number(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation in place whose other operand is one real number."""

    def handler(tensors: Tensors, *operands: Any, **named: Any) -> Any:
        number = operands[0] if len(operands) == 1 and not named else None
        if type(number) is torch.Tensor and not number.ndim and not number.is_complex():
            number = number.detach().clone()
        elif type(number) not in (int, float):
            return NotImplemented
        factor = number if operation is torch._foreach_mul_ else None
        return _change(tensors, lambda values: operation(values, number), factor)

    return handler


def _unscale(tensors: Tensors, found_inf: torch.Tensor, factor: torch.Tensor) -> Any:
    unscale, factor = torch._amp_foreach_non_finite_check_and_unscale_, factor.clone()
    (plain, groups), number = _sorted(tensors), factor.reshape(())
    if plain:
        unscale(plain, found_inf, factor)
    for group, members in groups.items():
        flag = group.check_finite(members, found_inf)
        group.change(members, lambda values, own=flag: unscale(values, own, factor), number)
    return None


_HANDLERS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._foreach_norm: _norms,
    torch.linalg.vector_norm: _norms,
    torch._foreach_mul_: _with_number(torch._foreach_mul_),
    torch.Tensor.mul_: _with_number(torch._foreach_mul_),
    torch._foreach_clamp_min_: _with_number(torch._foreach_clamp_min_),
    torch._foreach_clamp_max_: _with_number(torch._foreach_clamp_max_),
    torch._foreach_zero_: lambda tensors: _change(tensors, torch._foreach_zero_),
    torch.Tensor.zero_: lambda tensors: _change(tensors, torch._foreach_zero_),
    torch._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
