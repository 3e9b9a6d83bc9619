"""What `.grad` holds for a gradient on its way: a tensor without memory.

The 2-norm comes from the ranks' shares, and a few changes are queued for later. Anything else waits
and gets the real gradient, so a function that is not known here costs only time.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.deferred import torch_internals
from bucketline._hook.delivery.deferred.locks import METADATA, use
from bucketline._hook.delivery.deferred.norms import Tensors
from bucketline._hook.delivery.deferred.torch_internals import TensorBase, unscale_

_NO_MEMORY = (
    "with overlap_forward=True this gradient has no memory until it has arrived; "
    "pass its detach() instead, or call bucketline.state_of(ddp).flush() first"
)
_ATEN = torch.ops.aten
_SYM_SIZE, _NUMEL = _ATEN.sym_size.default, _ATEN.numel.default
_SIZES = (_SYM_SIZE, _NUMEL, _ATEN.size.default, _ATEN.dim.default, _ATEN.sym_numel.default)


class Source(Protocol):
    """The group that brings the gradients. It knows each by its position."""

    parameters: list[Any]
    received: Tensors

    def settle(self, cause: str | None) -> None: ...
    def give_memory(self) -> None: ...
    def norms_of(self, positions: list[int], dtype: torch.dtype | None) -> Tensors: ...
    def flag_overflow(self, positions: list[int], found_inf: torch.Tensor) -> torch.Tensor: ...
    def change(self, positions: list[int], run: Callable[..., Any], factor: Any) -> None: ...


class Placeholder(torch.Tensor):
    # Without a dict it is less work for the garbage collector.
    __slots__ = ("gradient", "has_memory", "position", "source")
    gradient: torch.Tensor  # the real one, which is locked until its values have arrived
    source: Source
    position: int
    has_memory: bool
    like = property(lambda self: self.source.received[self.position])  # has the same metadata
    # Faster than through __torch_function__.
    is_sparse, grad_fn = False, None
    dtype = property(lambda self: self.like.dtype)
    device = property(lambda self: self.like.device)

    @staticmethod
    def templates(likes: Sequence[torch.Tensor]) -> Tensors:
        anchor = likes[0].new_empty(())
        templates = [anchor.expand(each.shape) for each in likes]
        torch_internals.remove_memory(anchor, _NO_MEMORY)
        torch_internals.allow_foreach(Placeholder)
        return templates

    @staticmethod
    def install(source: Source, position: int, template: torch.Tensor) -> "Placeholder":
        """Takes the place of the parameter's gradient. Torch functions must be off."""
        self: Placeholder = torch_internals.as_subclass(Placeholder, template)
        parameter = source.parameters[position]
        self.gradient, self.source, self.position = parameter.grad, source, position
        self.has_memory = True  # for the setter, which asks for the size
        parameter.grad = self
        self.has_memory = False
        return self

    def give_memory(self) -> None:
        """For C++ code that holds the placeholder itself. Torch functions must be off."""
        self.has_memory = True
        self.data = torch_internals.as_subclass(Placeholder, TensorBase.detach(self.gradient))

    def awaited(self) -> torch.Tensor:
        self.source.settle("reading a gradient")
        gradient: torch.Tensor = use(self.gradient)
        return gradient

    _bucketline_awaited = awaited  # for the C++ core

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        return self.awaited().requires_grad_() if mode else self

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _OF_A_LIKE_TENSOR:
            return function(args[0].like, *args[1:], **(kwargs or {}))
        if args and (handler := _HANDLERS.get(function)):
            is_one = isinstance(args[0], torch.Tensor)
            results = handler([args[0]] if is_one else args[0], *args[1:], **(kwargs or {}))
            if results is not NotImplemented:
                return results[0] if is_one else results
        return _call_with_real(function, args, kwargs)

    @classmethod
    @torch_internals.skipped_by_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _SYM_SIZE and args[0].has_memory:
            return None  # which asks torch for the tensor's own
        return _call_from_cpp(function, args, kwargs)


@never_compiled
def _call_from_cpp(function: Any, args: Any, kwargs: Any) -> Any:
    if function not in _SIZES:
        return _call_with_real(function, args, kwargs)
    if not (placeholder := args[0]).has_memory:
        # `data_ptr()` asks for this after it has taken the null pointer.
        if function is _NUMEL and not torch_internals.CAN_FORBID_POINTERS:
            raise RuntimeError(_NO_MEMORY)
        placeholder.awaited()
        placeholder.source.give_memory()
    return function(placeholder.like, *args[1:])


def _forwarding(name: str) -> property:
    return property(lambda self: getattr(self.awaited(), name))


# Torch shows this name where it refuses a subclass, as `nn.Parameter` does.
Placeholder.__name__ = "Placeholder (whose detach() gives the plain gradient)"
for _name in ("__reduce_ex__", "__deepcopy__", "__repr__", "as_subclass"):
    setattr(Placeholder, _name, _forwarding(_name))


def _call_with_real(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    real = torch_internals.tree_map_only(Placeholder, Placeholder.awaited, (args, kwargs or {}))
    result = function(*real[0], **real[1])
    # After `p.grad /= 2` the placeholder must stay, for the sake of the shared norm.
    return args[0] if args and result is real[0][0] else result


def _by_source(tensors: Tensors) -> tuple[Tensors, dict[Source, list[int]]]:
    """The ordinary gradients, and the positions of the others."""
    plain, sources = [], dict[Source, list[int]]()
    for each in tensors:
        if type(each) is Placeholder:
            sources.setdefault(each.source, []).append(each.position)
        else:
            plain.append(each)
    return plain, sources


def _norms(tensors: Tensors, ord: float = 2, *others: Any, dtype: Any = None, **named: Any) -> Any:
    if ord != 2 or others or named:
        return NotImplemented
    plain, sources = _by_source(tensors)
    norms: dict[Source | None, Any] = {
        source: iter(source.norms_of(positions, dtype)) for source, positions in sources.items()
    }
    norms[None] = iter(torch._foreach_norm(plain, 2, dtype=dtype) if plain else ())
    return [next(norms[each.source if type(each) is Placeholder else None]) for each in tensors]


def _change(tensors: Tensors, run: Callable[..., Any], factor: Any = None) -> Tensors:
    plain, sources = _by_source(tensors)
    if plain:
        run(plain)
    for source, positions in sources.items():
        source.change(positions, run, factor)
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


def _unscale(tensors: Tensors, found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    plain, sources = _by_source(tensors)
    factor = factor.clone()
    if plain:
        unscale_(plain, found_inf, factor)
    for source, positions in sources.items():
        flag = source.flag_overflow(positions, found_inf)
        source.change(
            positions, lambda values, own=flag: unscale_(values, own, factor), factor.sum()
        )


_OF_A_LIKE_TENSOR = METADATA - {torch.Tensor.stride, torch.Tensor.requires_grad_}
_HANDLERS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._foreach_norm: _norms,
    torch.linalg.vector_norm: _norms,
    torch._foreach_mul_: _with_number(torch._foreach_mul_),
    torch.Tensor.mul_: _with_number(torch._foreach_mul_),
    torch._foreach_clamp_min_: _with_number(torch._foreach_clamp_min_),
    torch._foreach_clamp_max_: _with_number(torch._foreach_clamp_max_),
    torch._foreach_zero_: lambda tensors: _change(tensors, torch._foreach_zero_),
    torch.Tensor.zero_: lambda tensors: _change(tensors, torch._foreach_zero_),
    unscale_: _unscale,
}
