"""Runs code around the optimizers' updates, through torch's global step hooks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.closures import closure_of, with_closure


class Update(NamedTuple):
    """What one `Optimizer.step` is about to change of a DDP module."""

    optimizer: Optimizer
    groups: list[tuple[dict[str, Any], list[torch.Tensor]]]  # options, and their parameters

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [each for _, parameters in self.groups for each in parameters]


Wrapper = Callable[[Update], contextlib.AbstractContextManager[None]]

# Modules share one pair of hooks. Removing a pair whenever a module is collected could change
# torch's hooks while it iterates over them.
_WATCHERS: "list[UpdateWatcher]" = []
_HOOKS = contextlib.ExitStack()


class UpdateWatcher:
    """Wraps each parameter's first update after a backward pass. Of nested steps, the outer."""

    def __init__(self) -> None:
        self._due: set[int] = set()
        self._wrappers: Sequence[Wrapper] = ()
        self._running: dict[int, contextlib.ExitStack] = {}  # by optimizer
        _HOOKS.close()
        _HOOKS.enter_context(optimizers.register_optimizer_step_pre_hook(_before_step))
        _HOOKS.enter_context(optimizers.register_optimizer_step_post_hook(_after_step))
        _WATCHERS.append(self)

    def expect(self, parameters: Sequence[torch.Tensor], wrappers: Sequence[Wrapper]) -> None:
        self._due, self._wrappers = set(map(id, parameters)), wrappers

    def begin(self, optimizer: Optimizer) -> None:
        groups = [
            (group, due)
            for group in optimizer.param_groups
            if (due := [each for each in group["params"] if id(each) in self._due])
        ]
        if groups:
            update = Update(optimizer, groups)
            self._due.difference_update(map(id, update.parameters))
            running = self._running.setdefault(id(optimizer), contextlib.ExitStack())
            for wrapper in self._wrappers:
                running.enter_context(wrapper(update))

    def end(self, optimizer: Optimizer | None = None) -> None:
        """Without an optimizer it ends all, since a step that raises calls no post-hook."""
        for key in [key for key in self._running if optimizer is None or key == id(optimizer)]:
            self._running.pop(key).close()

    def close(self) -> None:
        self.end()
        _WATCHERS.remove(self)
        if not _WATCHERS:
            _HOOKS.close()


@never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    closure = closure_of(args, kwargs)
    if not callable(closure):
        return _begin(optimizer)
    versions = _versions(optimizer)

    def closure_then_begin() -> Any:
        # An optimizer such as SAM moves the weights for the closure, which is not its update.
        has_moved = _versions(optimizer) != versions
        loss = closure()
        if not has_moved:
            _begin(optimizer)
        return loss

    return with_closure(args, kwargs, closure_then_begin)


@never_compiled
def _begin(optimizer: Optimizer) -> None:
    for watcher in _WATCHERS.copy():
        watcher.begin(optimizer)


@never_compiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for watcher in _WATCHERS.copy():
        watcher.end(optimizer)


@never_compiled
def _versions(optimizer: Optimizer) -> int:
    return sum(each._version for group in optimizer.param_groups for each in group["params"])


@contextlib.contextmanager
def without_gradients(update: Update) -> Iterator[None]:
    """Makes the optimizer skip the step that fills the pipeline.

    Zeros would still move the weights under momentum or weight decay, but everything else that
    reads `.grad`, GradScaler included, needs a tensor there. So it is hidden for that call only.
    """
    hidden = [(each, each.grad) for each in update.parameters]
    for parameter, _ in hidden:
        parameter.grad = None
    yield
    for parameter, gradient in hidden:
        parameter.grad = gradient
