"""Keeps optimizers still in the step that fills the pipeline."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from bucketline._hook.ddp.compiler import never_compiled


class IdleStep:
    """While `is_now`, `Optimizer.step` finds no gradients for the parameters and skips them.

    Zeros would still move the weights under momentum or weight decay, but everything else that
    reads `.grad`, GradScaler included, needs a tensor there. So it is hidden for that call only.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.is_now = False
        self._ids = set(map(id, parameters))
        self._hidden: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # by optimizer
        # Now, since a step with a closure begins before its backward pass.
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        self.hooks.enter_context(optimizers.register_optimizer_step_post_hook(self._show))

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._hide(optimizer)

        def closure_then_hide() -> Any:
            loss = closure()
            self._hide(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_hide, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_hide}

    @never_compiled
    def _hide(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if self.is_now else ():
            for parameter in group["params"]:
                if id(parameter) in self._ids and parameter.grad is not None:
                    self._hidden.setdefault(id(optimizer), []).append((parameter, parameter.grad))
                    parameter.grad = None

    @never_compiled
    def _show(self, optimizer: Optimizer, *_: object) -> None:
        for parameter, gradient in self._hidden.pop(id(optimizer), ()):
            parameter.grad = gradient
