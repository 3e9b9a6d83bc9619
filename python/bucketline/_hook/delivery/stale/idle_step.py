"""Keeps optimizers still in the step that fills the pipeline."""

from collections.abc import Iterable

import torch

from bucketline._hook.delivery.optimizer_steps import OptimizerSteps


class IdleStep:
    """While `is_now`, `Optimizer.step` finds no gradients for the parameters and skips them.

    Zeros would still move the weights under momentum or weight decay, but everything else that
    reads `.grad`, GradScaler included, needs a tensor there. So it is hidden for that call only.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.is_now = False
        self._ids = set(map(id, parameters))
        self._hidden: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # by optimizer
        self._steps = OptimizerSteps(self._hide, self._show)

    def remove(self) -> None:
        self.is_now = False
        self._steps.remove()

    def _show(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, gradient in self._hidden.pop(id(optimizer), ()):
            parameter.grad = gradient

    def _hide(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.is_now:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in self._ids and parameter.grad is not None:
                    self._hidden.setdefault(id(optimizer), []).append((parameter, parameter.grad))
                    parameter.grad = None
