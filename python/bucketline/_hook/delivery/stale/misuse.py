"""Refuses training loops whose gradients would go wrong a step late."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import get_gradient_edge

from bucketline._hook.ddp.autograd import after_ddp_has_finished, is_in_backward
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.stale.updates import Update

_LONGEST_CYCLE = 16
# Fewer could be a loop that happens to skip a bad batch twice.
_REPEATS = 3


class ClearingGuard:
    """A delivered gradient that is still in `.grad` at the next pass would be sent once more.

    That does no harm to a parameter that no optimizer updates, so the error comes with the update.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._has_optimizer = False
        self._unchecked: dict[int, int | None] = {}  # with the gradient's version after its update
        # Whether each gradient was not cleared, as a flag on its device.
        self._outgoing: dict[int, torch.Tensor] = {}
        self._in_pipeline: list[dict[int, torch.Tensor]] = []  # those of the last two passes
        self.hooks = contextlib.ExitStack()
        for each in (each for each in parameters if each.requires_grad):
            # A hook on the tensor would also fire for torch.autograd.grad, which adds nothing.
            inspect = functools.partial(self._inspect, each)
            self.hooks.enter_context(get_gradient_edge(each).node.register_prehook(inspect))

    def note_delivery(self) -> None:
        self._unchecked = dict.fromkeys(map(id, self._parameters))
        self._in_pipeline, self._outgoing = [*self._in_pipeline[-1:], self._outgoing], {}
        if not self._has_optimizer:
            self._check(self._parameters)

    @contextlib.contextmanager
    def around(self, update: Update) -> Iterator[None]:
        self._has_optimizer = True
        self._check(update.parameters)
        yield
        for each in update.parameters:
            if id(each) in self._unchecked and each.grad is not None:
                self._unchecked[id(each)] = each.grad._version

    @never_compiled
    def _inspect(self, parameter: torch.Tensor, _: object) -> None:
        if (key := id(parameter)) not in self._unchecked:
            return
        version, gradient = self._unchecked.pop(key), parameter.grad
        # Zeroing in place raises the version, which saves reading the gradient.
        if gradient is not None and version in (None, gradient._version):
            self._outgoing[key] = gradient.any()

    def _check(self, parameters: Sequence[torch.Tensor]) -> None:
        if any(flags.get(id(each)) for flags in self._in_pipeline if flags for each in parameters):
            raise RuntimeError(
                "with staleness=1 a backward pass must not add to the gradients that the one "
                "before delivered, or steps get mixed. Call zero_grad() between steps, and run all "
                "but the last forward and backward pass of a step under ddp.no_sync()"
            )


class OptimizerGuard:
    """Watches which optimizers follow each backward pass, and for a GradScaler that is unknown."""

    def __init__(self, parameters: Sequence[torch.Tensor], scaler: GradScaler | None) -> None:
        self._parameters = parameters
        self._scaler, self._scale = scaler, 0.0
        self._stepped: set[int] = set()  # the optimizers, since the last pass
        self._history: list[set[int]] = []
        self._marked_type: type | None = _refusing_other_scalers(scaler)

    def note_pass(self) -> None:
        stepped, self._stepped = self._stepped, set()
        scale, self._scale = self._scale, 1.0 if self._scaler is None else self._scaler.get_scale()
        # A scaler lowers its scale when it has skipped an update.
        if scale and self._scale >= scale:
            self._history = [*self._history, stepped][-_LONGEST_CYCLE * _REPEATS :]
        if _takes_turns(self._history):
            raise RuntimeError(
                "staleness=1 hands each backward pass the gradients of the one before, but this "
                "module's passes take turns between optimizers, or between an update and none, as "
                "in a GAN. Use staleness=0 for this module. If the passes are parts of one step, "
                "run all but the last under ddp.no_sync()"
            )

    @contextlib.contextmanager
    def around(self, update: Update) -> Iterator[None]:
        self._stepped.add(id(update.optimizer))
        self.unmark_gradients()
        yield

    def mark_gradients(self) -> None:
        """Until the first update, they are of a subclass that notices being unscaled."""
        if self._marked_type is not None and is_in_backward():
            after_ddp_has_finished(functools.partial(self._retype, torch.Tensor, self._marked_type))

    def unmark_gradients(self) -> None:
        if self._marked_type is not None:
            self._retype(self._marked_type, torch.Tensor)
        self._marked_type = None

    @never_compiled
    def _retype(self, old: type, new: type) -> None:
        for parameter in self._parameters:
            if type(gradient := parameter.grad) is old:
                gradient.__class__ = new


def _takes_turns(history: Sequence[set[int]]) -> bool:
    cycles = (history[-length:] for length in range(2, _LONGEST_CYCLE + 1))
    return any(
        history[-len(cycle) * _REPEATS :] == list(cycle) * _REPEATS
        for cycle in cycles
        if any(each != cycle[0] for each in cycle)
    )


def _refusing_other_scalers(scaler: GradScaler | None) -> type:
    class MarkedGradient(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            # A scaler notes the optimizer before it unscales the gradients.
            is_given_one = getattr(scaler, "_per_optimizer_states", None)
            if func is torch._amp_foreach_non_finite_check_and_unscale_ and not is_given_one:
                raise RuntimeError(
                    "staleness=1 has to follow the loss scale, but the hook was not given the "
                    "GradScaler that steps this optimizer; pass it as grad_scaler=, or leave "
                    "staleness out"
                )
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    return MarkedGradient
