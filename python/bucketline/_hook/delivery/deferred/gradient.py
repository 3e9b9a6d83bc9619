"""One parameter's gradient in a deferred group, from the end of backward to the next."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from bucketline._hook.delivery.deferred.placeholder import Placeholder

if TYPE_CHECKING:
    from bucketline._hook.delivery.deferred.group import PendingGroup


def _nothing() -> None:
    return None


class PendingGradient:
    """All ranks must clip by the same norm, but one from the shares differs in the last bits.

    So a rank that gets the gradient early keeps its placeholder in `.grad` until the step.
    """

    shares_norm = is_updating = False
    # Weak, so that `zero_grad` frees the memory as usual.
    placeholder: Callable[[], Any] = staticmethod(_nothing)
    gradient: Callable[[], Any] = staticmethod(_nothing)
    storage: Callable[[], Any] = staticmethod(_nothing)
    _norm_on_arrival: torch.Tensor | None = None

    def __init__(
        self, parameter: torch.Tensor, received: torch.Tensor, group: "PendingGroup", index: int
    ) -> None:
        self.parameter, self.group, self.index = parameter, group, index
        self.values = self.received = received  # in DDP's bucket
        self.neighbours = 0  # in that bucket

    @property
    def is_in_place(self) -> bool:
        """Whether `.grad` is still the placeholder."""
        return (
            placeholder := self.placeholder()
        ) is not None and self.parameter.grad is placeholder

    def replace(self, gradient: torch.Tensor, storage: torch.UntypedStorage) -> None:
        self.gradient, self.storage = weakref.ref(gradient), weakref.ref(storage)
        self.placeholder, self.shares_norm = weakref.ref(Placeholder.install(gradient, self)), True

    def norm(self, shared: torch.Tensor) -> torch.Tensor:
        """The shared norm holds unless the user has changed the gradient. No host has to look."""
        if self._norm_on_arrival is None:
            return shared
        own = _norm(self.placeholder().awaited())
        return torch.where(own == self._norm_on_arrival, shared, own.to(shared.dtype))

    def before_changes(self, *, has_just_arrived: bool) -> None:
        """In the worker, where torch functions are off, so that this passes the gradient's lock."""
        if (gradient := self.gradient()) is None:
            return
        self.values = torch._C.TensorBase.detach(gradient)
        if has_just_arrived and self.values.data_ptr() != self.received.data_ptr():
            self.values.copy_(self.received)
        if (before := self._norm_on_arrival) is not None:
            self._norm_on_arrival = before.where(before == _norm(self.values), torch.nan)

    def after_changes(self) -> None:
        values, self.values, self.is_updating = self.values, self.received, False
        if (gradient := self.gradient()) is None:
            return
        if self.shares_norm:
            before, now = self._norm_on_arrival, _norm(values)
            self._norm_on_arrival = now if before is None else now.where(~before.isnan(), torch.nan)
        elif self.is_in_place:
            self.group.unlock(gradient)
            self.parameter.grad = gradient
            self.group.lock(gradient, holds=False)
        if (placeholder := self.placeholder()) is not None and not placeholder.has_memory:
            placeholder.give_memory(values)

    def release(self) -> None:
        """Leaves an ordinary gradient. It must have arrived, and be unlocked."""
        if (placeholder := self.placeholder()) is not None:
            placeholder.pending = None
            if self.is_in_place:
                self.parameter.grad = placeholder.gradient
        self.shares_norm = self.is_updating = False
        self.placeholder = self.gradient = self.storage = _nothing
        self._norm_on_arrival = None


def _norm(values: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm
