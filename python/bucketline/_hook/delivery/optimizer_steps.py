"""Sees the steps of all optimizers, since the user never hands one to the hook."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from bucketline._hook.ddp.compiler import never_compiled

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerSteps:
    """Calls `before` when a step is about to read the gradients, and `after` when it has ended.

    It must be in place beforehand: with a closure, `step` begins before the backward pass.
    """

    def __init__(
        self, before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]
    ) -> None:
        self._before, self._after = never_compiled(before), after
        self._handles = [
            optimizers.register_optimizer_step_pre_hook(self._before_step),
            optimizers.register_optimizer_step_post_hook(self._after_step),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @never_compiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        is_positional = len(args) > 1
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure):
            self._before(optimizer)
            return None

        def closure_then_before() -> Any:
            loss = closure()
            self._before(optimizer)
            return loss

        if is_positional:
            return (args[0], closure_then_before, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_before}

    @never_compiled
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._after(optimizer)
