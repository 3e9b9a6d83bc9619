"""What torch's clipping, loss scaling and `zero_grad` get in place of a gradient on its way.

Norms are answered from the ranks' shares, and changes are noted for later. Anything else waits.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_map_only

from bucketline._hook.delivery.deferred import guards
from bucketline._hook.delivery.deferred.backlog import LateGradient, LateGroup

Tensors = list[torch.Tensor]
Change = Callable[[Tensors], object]


class Proxy(torch.Tensor):
    # Plain attributes, since torch's own would each cost a call of __torch_function__.
    dtype: Any = None
    device: Any = None
    grad_fn = None
    is_sparse = False
    late: LateGradient
    answers_norms: bool

    @staticmethod
    def of(late: LateGradient, *, answers_norms: bool) -> "Proxy":
        values = late.values
        proxy: Proxy = torch.Tensor._make_subclass(Proxy, values)
        proxy.dtype, proxy.device = values.dtype, values.device
        proxy.late, proxy.answers_norms = late, answers_norms
        return proxy

    def requires_grad_(self, mode: bool = True) -> "Proxy":
        return self

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        handler = _HANDLERS.get(function)
        if handler is None or kwargs:
            args, kwargs = tree_map_only(Proxy, _real, (args, kwargs or {}))
            return function(*args, **kwargs)
        if isinstance(args[0], Proxy):
            results = handler([args[0]], *args[1:])
            return results[0] if results else args[0]
        return handler(*args)


# Or torch would clip them one by one.
_foreach_utils._foreach_supported_types.append(Proxy)


def _real(tensor: torch.Tensor, cause: str = "reading a gradient") -> torch.Tensor:
    gradient = tensor.late.deliver(cause) if isinstance(tensor, Proxy) else tensor
    assert gradient is not None
    return gradient


def _norms(tensors: Tensors, order: float = 2.0) -> Tensors:
    @functools.cache
    def shared(group: LateGroup) -> Sequence[torch.Tensor]:
        dtype = group.gradients[0].values.dtype.to_real()
        # The sum overflows where torch's own would.
        return group.squares.to(torch.promote_types(dtype, torch.float32)).sqrt().to(dtype).unbind()

    norms: dict[int, torch.Tensor] = {}
    for at, tensor in enumerate(tensors):
        if (
            isinstance(tensor, Proxy)
            and tensor.answers_norms
            and order == 2
            and tensor.late.has_shared_norm()
        ):
            norms[at] = shared(tensor.late.group)[tensor.late.index]
    if rest := [at for at in range(len(tensors)) if at not in norms]:
        cause = "clipping with deterministic=True" if order == 2 else f"a norm of order {order:g}"
        own = torch._foreach_norm([_real(tensors[at], cause) for at in rest], order)
        norms.update(zip(rest, own, strict=True))
    return [norms[at] for at in range(len(tensors))]


def _change(
    tensors: Tensors, change: Change, factor: torch.Tensor | None, now: Change | None = None
) -> None:
    """Changes the gradients that are here, and notes it for the others.

    If it multiplies them by a `factor`, their norms stay known.
    """
    here = [each for each in tensors if not isinstance(each, Proxy)]
    arrived: list[LateGradient] = []
    for group, members in _by_group(tensors).items():
        if owed := [each for each in members if each.is_owed]:
            group.note(lambda gradients: _change_values(change, gradients), owed)
        arrived += (each for each in members if not each.is_owed)
        for each in members:
            each.shares_norm = factor is not None and each.has_shared_norm()
        if factor is not None and len(members) == len(group.gradients):
            group.squares.mul_(factor.double().square())
        elif factor is not None:
            group.squares[[each.index for each in members]] *= factor.double().square()
    if here := here + [_real(each.proxy) for each in arrived]:
        (now or change)(here)
    for each in arrived:
        each.take_fingerprint()
        each.refresh()


def _change_values(change: Change, gradients: list[LateGradient]) -> None:
    change([each.values for each in gradients])


def _by_group(tensors: Tensors) -> dict[LateGroup, list[LateGradient]]:
    groups: dict[LateGroup, list[LateGradient]] = {}
    for tensor in tensors:
        if isinstance(tensor, Proxy):
            groups.setdefault(tensor.late.group, []).append(tensor.late)
    return groups


def _multiply(tensors: Tensors, factor: torch.Tensor) -> None:
    _change(tensors, lambda values: torch._foreach_mul_(values, factor), factor)


def _unscale(tensors: Tensors, found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    for group, members in _by_group(tensors).items():
        for each in members:
            # The square of a finite float64 can overflow, which no wider type would show.
            if not each.shares_norm or each.values.dtype.to_real() == torch.float64:
                each.deliver("checking these gradients for overflow")
        owed = [each.index for each in members if each.is_owed]
        squares = group.squares if len(owed) == len(group.gradients) else group.squares[owed]
        found_inf.masked_fill_(~squares.isfinite().all(), 1)

    def unscale(flag: torch.Tensor, values: Tensors) -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(values, flag, factor)

    later = functools.partial(unscale, torch.zeros_like(found_inf))
    _change(tensors, later, factor.reshape(()), now=functools.partial(unscale, found_inf))


def _zero(tensors: Tensors) -> None:
    def target(tensor: torch.Tensor) -> torch.Tensor:
        """A gradient with memory of its own need not wait for the update that uses its values."""
        if isinstance(tensor, Proxy):
            gradient = guards.real_gradient(tensor.late.parameter)
            if gradient is not None and not tensor.late.is_in_bucket(gradient):
                tensor.late.forget_gradient()
        return tensor

    _change(list(map(target, tensors)), torch._foreach_zero_, None)


def _clamping(clamp: Callable[[Tensors, float], object]) -> Callable[[Tensors, float], None]:
    return lambda tensors, limit: _change(tensors, lambda values: clamp(values, limit), None)


_HANDLERS: dict[Callable[..., Any], Callable[..., Tensors | None]] = {
    torch._foreach_norm: _norms,
    torch.linalg.vector_norm: _norms,
    torch._foreach_mul_: _multiply,
    torch.Tensor.mul_: _multiply,
    torch._amp_foreach_non_finite_check_and_unscale_: _unscale,
    torch._foreach_zero_: _zero,
    torch.Tensor.zero_: _zero,
    torch._foreach_clamp_min_: _clamping(torch._foreach_clamp_min_),
    torch._foreach_clamp_max_: _clamping(torch._foreach_clamp_max_),
}
