"""Refuses training loops whose gradients would go wrong a step late."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import get_gradient_edge
from torch.optim import optimizer as optimizers

from bucketline._hook.ddp.autograd import after_ddp_has_finished, is_in_backward
from bucketline._hook.ddp.compiler import never_compiled

# A loop shows its habits early, and a hook on every optimizer is not free.
_WATCHED_PASSES = 100
_LONGEST_CYCLE = 16
# Fewer could be a loop that happens to skip a bad batch twice.
_REPEATS = 3


class AccumulationGuard:
    """Without `no_sync`, a second pass would send what the first delivered around once more.

    The sign is a gradient that is still there when the next arrives, with no update in between.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], *, some_go_unused: bool) -> None:
        self._parameters = parameters
        self._updates = 0
        self._unchecked: set[int] = set()
        self._watched = list(parameters if some_go_unused else [*parameters[:1], *parameters[-1:]])
        self.hooks = contextlib.ExitStack()
        for each in self._watched:
            if each.requires_grad:
                # A hook on the tensor would also fire for torch.autograd.grad, which adds nothing.
                check = functools.partial(self._check, each)
                self.hooks.enter_context(get_gradient_edge(each).node.register_prehook(check))

    def note_delivery(self) -> None:
        self._updates = self._count_updates()
        self._unchecked = set(map(id, self._watched))

    def _count_updates(self) -> int:
        return sum(parameter._version for parameter in self._parameters)

    @never_compiled
    def _check(self, parameter: torch.Tensor, _: object) -> None:
        if id(parameter) not in self._unchecked:
            return
        self._unchecked.remove(id(parameter))
        if parameter.grad is None:
            return
        if self._count_updates() != self._updates:
            self._unchecked.clear()
        elif parameter.grad.any():  # asked last, as it waits for the device
            raise RuntimeError(
                "with staleness=1 a backward pass must not add to the gradients that the one "
                "before delivered, or steps get mixed. Call zero_grad() between steps, and run all "
                "but the last forward and backward pass of a step under ddp.no_sync()"
            )


class OptimizerGuard:
    """Watches which optimizers follow each backward pass, and for a GradScaler that is unknown."""

    def __init__(self, parameters: Sequence[torch.Tensor], scaler: GradScaler | None) -> None:
        self._parameters, self._ids = parameters, set(map(id, parameters))
        self._scaler, self._scale = scaler, 0.0
        self._stepped: set[int] = set()  # the optimizers, since the last pass
        self._history: list[set[int]] = []
        self._marked_type: type | None = _refusing_other_scalers(scaler)
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(optimizers.register_optimizer_step_pre_hook(self._note_step))
        self.hooks.callback(self._unmark_gradients)

    def note_pass(self) -> None:
        if len(self._history) == _WATCHED_PASSES:
            self.hooks.close()
            return
        stepped, self._stepped = self._stepped, set()
        scale, self._scale = self._scale, 1.0 if self._scaler is None else self._scaler.get_scale()
        # A scaler lowers its scale when it has skipped an update.
        if scale and self._scale >= scale:
            self._history.append(stepped)
        if _takes_turns(self._history):
            raise RuntimeError(
                "staleness=1 hands each backward pass the gradients of the one before, but this "
                "module's passes take turns between optimizers, or between an update and none, as "
                "in a GAN. Use staleness=0 for this module. If the passes are parts of one step, "
                "run all but the last under ddp.no_sync()"
            )

    def mark_gradients(self) -> None:
        """Until the first update, they are of a subclass that notices being unscaled."""
        if self._marked_type is not None and is_in_backward():
            after_ddp_has_finished(functools.partial(self._retype, torch.Tensor, self._marked_type))

    def _unmark_gradients(self) -> None:
        if self._marked_type is not None:
            self._retype(self._marked_type, torch.Tensor)
        self._marked_type = None

    @never_compiled
    def _retype(self, old: type, new: type) -> None:
        for parameter in self._parameters:
            if type(gradient := parameter.grad) is old:
                gradient.__class__ = new

    @never_compiled
    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        own = (id(each) for group in optimizer.param_groups for each in group["params"])
        if not self._ids.isdisjoint(own):
            self._stepped.add(id(optimizer))
            self._unmark_gradients()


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
                    "GradScaler that steps this optimizer; pass it as grad_scaler="
                )
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    return MarkedGradient
