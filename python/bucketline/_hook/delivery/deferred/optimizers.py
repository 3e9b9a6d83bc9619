"""Splits an optimizer's step into what can run now, and a piece for each pending group.

Each part is run by a copy of the optimizer that lists only its own parameters, and shares their
state. The user's optimizer is never changed, so an interruption leaves nothing to put back.
"""

import collections
import functools
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from bucketline import _streams
from bucketline._hook.ddp.compiler import is_under_compiler, never_compiled
from bucketline._hook.delivery.closures import closure_of, with_closure
from bucketline._hook.delivery.deferred import gpu, worker
from bucketline._hook.delivery.deferred.aliases import UsualCounts, has_alias, with_storages
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.norms import Tensors
from bucketline._hook.delivery.deferred.step import STEPS, PendingStep
from bucketline._hook.delivery.deferred.torch_internals import TensorBase, step_pre_hooks
from bucketline._hook.record.clock import Mark

# Each keeps its state by parameter, updates it in place, and changes nothing else. A subclass may.
_NAMES = "SGD Adam AdamW Adafactor Muon Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"
SAFE_IN_PIECES = tuple(getattr(optim, name) for name in _NAMES.split())
# Between two backward passes. Another model may go on training after ours has stopped.
_MOST_STEPS_TIMED = 8
_NO_OPTIONS = ("params", "param_names", "param_groups", "state")

_Numbers = dict[int, int]  # of the parameter group, by the parameter's id
_HOOKS: list[RemovableHandle] = []
_STARTS: list[tuple[PendingStep, Mark]] = []


def follow_steps() -> None:
    """One pair of hooks serves all modules, since a finalizer must not remove one that runs."""
    if STEPS and not _HOOKS:
        _HOOKS.append(optimizers.register_optimizer_step_pre_hook(_before_step))
        _HOOKS.append(optimizers.register_optimizer_step_post_hook(_after_step))
    while _HOOKS and not STEPS:
        _HOOKS.pop().remove()


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    return _split_step(optimizer, args, kwargs, is_under_compiler())


@never_compiled
def _after_step(*_: object) -> None:
    while _STARTS:
        step, start = _STARTS.pop()
        if len(timed := step.recorder.deferral.optimizer_steps) < _MOST_STEPS_TIMED:
            timed.append((start, step.recorder.clock.now()))


@never_compiled
def _split_step(optimizer: Optimizer, args: Any, kwargs: Any, is_compiled: bool) -> Any:
    """Returns other arguments for `step`, of which the first is the optimizer."""
    groups = optimizer.param_groups
    numbers = {id(each): at for at, group in enumerate(groups) for each in group["params"]}
    steps = [each for each in list(STEPS) if not each.parameter_ids.isdisjoint(numbers)]
    if not steps:
        return None
    whole = "a compiled optimizer" if is_compiled else _why_in_one_piece(optimizer, numbers)
    closure = closure_of(args, kwargs)
    if not callable(closure):
        rest = _postpone(optimizer, steps, numbers, whole)
        return None if rest is optimizer else ((rest, *args[1:]), kwargs)
    if not whole:
        with torch.enable_grad():
            loss = closure()  # as these optimizers do before all else
        return (_postpone(optimizer, steps, numbers, None),), {"closure": lambda: loss}

    def closure_then_wait() -> Any:
        loss = closure()
        _postpone(optimizer, steps, numbers, whole)
        return loss

    return with_closure(args, kwargs, closure_then_wait)


def _why_in_one_piece(optimizer: Optimizer, numbers: _Numbers) -> str | None:
    if type(optimizer) not in SAFE_IN_PIECES or optimizer.defaults.get("differentiable"):
        return f"{type(optimizer).__name__}, which is not known to be safe in pieces"
    modules = (str(getattr(each, "__module__", "")) for each in step_pre_hooks(optimizer))
    if not all(each.startswith("bucketline.") for each in modules):
        return "a hook before the optimizer's step"
    if len(numbers) < sum(len(each["params"]) for each in optimizer.param_groups):
        return "an optimizer that lists a parameter twice"
    is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return "the optimizer's step under autocast" if is_autocast else None


def _postpone(
    optimizer: Optimizer, steps: list[PendingStep], numbers: _Numbers, whole: str | None
) -> Optimizer:
    """Returns an optimizer for the rest, whose tensors are all ordinary ones."""
    _STARTS[:] = [(step, step.recorder.clock.now()) for step in steps]
    rest = dict(numbers)
    for step in (each for each in steps if each.groups):
        reason = whole or ("a CUDA graph" if gpu.may_replay_graphs(step.device) else None)
        queue = functools.partial(_queue_updates, optimizer, rest, step, reason)
        for group, cause in worker.run(queue, step.device).items():
            group.settle(cause)
            group.release()
    if len(rest) == len(numbers):
        return optimizer
    groups = [
        {**group, "params": [each for each in group["params"] if id(each) in rest]}
        for group in optimizer.param_groups
    ]
    return _copy(optimizer, {}, groups)


def _queue_updates(
    optimizer: Optimizer, rest: _Numbers, step: PendingStep, whole: str | None
) -> dict[PendingGroup, str]:
    """In the worker. Takes them out of `rest`, and returns why each other group cannot wait."""
    causes, frozen = {}, optimizer if whole else _frozen(optimizer)
    for group in step.groups:
        listed = [at for at, each in enumerate(group.parameters) if id(each) in rest]
        group.norms.known.difference_update(listed)  # an optimizer may change the gradients
        if listed and (cause := whole or _queue_update(frozen, rest, group, listed, step.usual)):
            causes[group] = cause
    return causes


def _queue_update(
    frozen: Optimizer, rest: _Numbers, group: PendingGroup, listed: list[int], usual: UsualCounts
) -> str | None:
    """Or else returns why the group cannot wait."""
    if not group.is_pending or not group.updating.isdisjoint(listed):
        return "a second step of the optimizer"
    if not (positions := list(filter(group.installed().__contains__, listed))):
        return None
    parameters = [group.parameters[at] for at in positions]
    states = [dict(frozen.state.get(each, ())) for each in parameters]
    state = [value for each in states for value in each.values()]
    is_sgd, options = type(frozen) is optim.SGD, frozen.param_groups
    stateless = (rest[id(each)] for each, own in zip(parameters, states, strict=True) if not own)
    if any(not is_sgd or options[number]["momentum"] for number in stateless):
        return "the optimizer's first step"
    if set(map(type, parameters)) - {torch.nn.Parameter}:
        return "a parameter with a class of its own"
    if set(map(type, state)) - {torch.Tensor}:
        return "optimizer state that is no plain tensor"
    if has_alias(parameters, usual.parameter):
        return "a kept alias of a parameter, such as a state_dict()"
    if has_alias(state, usual.tensor):
        return "a kept view of the optimizer's state"
    numbers = [rest.pop(id(each)) for each in parameters]
    gradients = [group.received[at] for at in positions]
    update = functools.partial(_update, frozen, parameters, gradients, states, numbers)
    group.queue(update, _scratch_bytes(options[numbers[0]], gradients))
    group.locks.lock(with_storages(parameters + state))
    group.updating.update(positions)
    return None


def _update(
    frozen: Optimizer,
    parameters: Tensors,
    gradients: Tensors,
    states: list[dict[str, torch.Tensor]],
    numbers: list[int],
) -> None:
    """It works on aliases of its own, so the locks stay on until it has ended."""
    groups = {at: {**frozen.param_groups[at], "params": []} for at in sorted(set(numbers))}
    piece = _copy(frozen, {"state": collections.defaultdict(dict)}, list(groups.values()))
    detach = TensorBase.detach
    for weight, gradient, state, number in zip(
        map(detach, parameters), gradients, states, numbers, strict=True
    ):
        weight.grad = gradient
        groups[number]["params"].append(weight)
        piece.state[weight] = {name: detach(value) for name, value in state.items()}
    vars(type(piece).step)["__wrapped__"](piece)  # without the hooks, which have run


def _scratch_bytes(options: dict[str, Any], gradients: Tensors) -> int:
    """About the most that these optimizers take at once."""
    if options.get("fused"):
        return 0
    if (at_once := options.get("foreach")) is None:
        at_once = _streams.is_gpu(gradients[0].device)
    sizes = [each.nbytes for each in gradients]
    return max(3 * max(sizes), 2 * sum(sizes) if at_once else 0)


def _frozen(optimizer: Optimizer) -> Optimizer:
    """With the options as they are now, since a scheduler or GradScaler changes them afterwards."""

    def copied(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        return value.clone() if isinstance(value, torch.Tensor) else value

    own, *groups = (
        {name: copied(value) for name, value in each.items() if name not in _NO_OPTIONS}
        for each in (vars(optimizer), *optimizer.param_groups)
    )
    return _copy(optimizer, own, groups)


def _copy(like: Optimizer, changes: dict[str, Any], groups: list[Any]) -> Optimizer:
    copy: Optimizer = object.__new__(type(like))
    vars(copy).update(vars(like) | changes, param_groups=groups)
    return copy
