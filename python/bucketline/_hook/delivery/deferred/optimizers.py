"""Splits an optimizer's step into what can run now, and a piece for each pending group.

Each part is run by a copy of the optimizer that lists only its own parameters, and shares their
state. The user's optimizer is never changed, so an interruption leaves nothing to put back.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from bucketline import _streams
from bucketline._hook.ddp.compiler import is_under_compiler, never_compiled
from bucketline._hook.delivery.deferred import worker
from bucketline._hook.delivery.deferred.aliases import Usual, is_aliased
from bucketline._hook.delivery.deferred.gradient import PendingGradient
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.step import STEPS, PendingStep
from bucketline._hook.record.clock import Mark

# Each keeps its state by parameter, updates it in place, and changes nothing else. A subclass may.
_NAMES = "SGD Adam AdamW Adafactor Muon Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"
SAFE_IN_PIECES = tuple(getattr(optim, name) for name in _NAMES.split())
# Between two backward passes. Another model may go on training after ours has stopped.
_MOST_STEPS_TIMED = 8
_LISTS_OF_PARAMETERS = ("params", "param_names", "param_groups")

_Members = list[tuple[int, PendingGradient]]  # each with the number of its parameter group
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
    groups = optimizer.param_groups
    numbers = {id(each): at for at, group in enumerate(groups) for each in group["params"]}
    steps = [each for each in list(STEPS) if not each.parameter_ids.isdisjoint(numbers)]
    if not steps:
        return None
    whole = "a compiled optimizer" if is_compiled else _why_in_one_piece(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        now = _postpone(optimizer, steps, numbers, whole)
        return None if now is optimizer else ((now, *args[1:]), kwargs)
    if not whole:
        with torch.enable_grad():
            loss = closure()  # as these optimizers do before all else
        return (_postpone(optimizer, steps, numbers, _why_in_one_piece(optimizer)),), {
            "closure": lambda: loss
        }

    def closure_then_wait() -> Any:
        loss = closure()
        _postpone(optimizer, steps, numbers, whole)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_wait, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_wait}


def _why_in_one_piece(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in SAFE_IN_PIECES or optimizer.defaults.get("differentiable"):
        return f"{type(optimizer).__name__}, which is not known to be safe in pieces"
    shared = optimizers._global_optimizer_pre_hooks.values()
    are_ours = all(
        str(getattr(each, "__module__", "")).startswith("bucketline.") for each in shared
    )
    if optimizer._optimizer_step_pre_hooks or not are_ours:
        return "a hook before the optimizer's step"
    listed = [id(each) for group in optimizer.param_groups for each in group["params"]]
    if len(set(listed)) < len(listed):
        return "an optimizer that lists a parameter twice"
    return "the optimizer's step under autocast" if torch._C._is_any_autocast_enabled() else None


def _postpone(
    optimizer: Optimizer, steps: list[PendingStep], numbers: dict[int, int], whole: str | None
) -> Optimizer:
    """Returns an optimizer for the rest, whose tensors are all ordinary ones."""
    _STARTS[:] = [(step, step.recorder.clock.now()) for step in steps]
    postponed: set[int] = set()
    for step in (each for each in steps if each.groups):
        pieces = {
            group: [(numbers[key], each) for key, each in group.members.items() if key in numbers]
            for group in step.groups
        }
        for _, each in itertools.chain(*pieces.values()):
            each.shares_norm = False
        causes = dict.fromkeys(pieces, whole)
        if not whole:
            stream = _streams.current(step.device) if _streams.is_gpu(step.device) else None
            frozen = _copy(optimizer, is_frozen=True)
            note = functools.partial(_note_updates, frozen, pieces, step.usual, stream, postponed)
            causes = worker.run(note)
        for group, cause in causes.items():
            if members := pieces[group]:
                group.finish(cause)
                for _, each in members:
                    each.release()
    if not postponed:
        return optimizer
    rest = _copy(optimizer)
    for own, given in zip(rest.param_groups, optimizer.param_groups, strict=True):
        own["params"] = [each for each in given["params"] if id(each) not in postponed]
    return rest


def _note_updates(
    frozen: Optimizer,
    pieces: dict[PendingGroup, _Members],
    usual: Usual,
    stream: _streams.Stream | None,
    postponed: set[int],
) -> dict[PendingGroup, str | None]:
    """In the worker. Returns the groups that cannot wait, each with the reason."""
    causes: dict[PendingGroup, str | None] = {}
    for group, listed in pieces.items():
        members = [(number, each) for number, each in listed if each.is_in_place]
        to_lock: list[Any] = []
        if not group.is_pending or any(each.is_updating for _, each in listed):
            causes[group] = "a second step of the optimizer"
        elif cause := _why_not(frozen, members, usual, to_lock):
            causes[group] = cause
        elif members:
            group.note(_update(frozen, members), stream, _scratch_bytes(frozen, members))
            group.lock(*to_lock)
            for _, each in members:
                each.is_updating = True
                postponed.add(id(each.parameter))
    return causes


def _why_not(frozen: Optimizer, members: _Members, usual: Usual, to_lock: list[Any]) -> str | None:
    """Adds all that the update will change to `to_lock`."""
    for number, each in members:
        if type(parameter := each.parameter) is not torch.nn.Parameter:
            return "a parameter with a class of its own"
        if is_aliased(parameter, storage := parameter.untyped_storage(), usual.parameter):
            return "a kept alias of a parameter, such as a state_dict()"
        to_lock += (parameter, storage)
        state = frozen.state.get(parameter)
        if not state and (type(frozen) is not optim.SGD or frozen.param_groups[number]["momentum"]):
            return "the optimizer's first step"
        for value in state.values() if state else ():
            if type(value) is not torch.Tensor:
                return "optimizer state that is no plain tensor"
            if is_aliased(value, storage := value.untyped_storage(), usual.tensor):
                return "a kept view of the optimizer's state"
            to_lock += (value, storage)
    return None


def _update(frozen: Optimizer, members: _Members) -> Callable[[], None]:
    """It works on aliases of its own, so the locks stay on until it has ended."""
    piece, weights = _copy(frozen), []
    piece.state = collections.defaultdict(dict)
    for number, each in members:
        weights.append(weight := each.parameter.detach())
        piece.param_groups[number]["params"].append(weight)
        state = frozen.state.get(each.parameter, {})
        piece.state[weight] = {name: value.detach() for name, value in state.items()}

    def update() -> None:
        for weight, (_, each) in zip(weights, members, strict=True):
            weight.grad = each.values
        type(piece).step.__wrapped__(piece)  # type: ignore[attr-defined]  # without the hooks

    return update


def _scratch_bytes(frozen: Optimizer, members: _Members) -> int:
    """About the most that these optimizers take at once."""
    sizes, options = [each.received.nbytes for _, each in members], frozen.param_groups[0]
    if options.get("fused"):
        return 0
    if (at_once := options.get("foreach")) is None:
        at_once = _streams.is_gpu(members[0][1].received.device)
    return max(3 * max(sizes), 2 * sum(sizes) if at_once else 0)


def _copy(optimizer: Optimizer, *, is_frozen: bool = False) -> Optimizer:
    """Without parameters. Unless it `is_frozen`, it follows a scheduler that writes to tensors."""

    def copied(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        return value.clone() if isinstance(value, torch.Tensor) else value

    def options(given: dict[str, Any]) -> dict[str, Any]:
        names = given.keys() - _LISTS_OF_PARAMETERS
        return {name: copied(given[name]) if is_frozen else given[name] for name in names}

    copy: Optimizer = object.__new__(type(optimizer))
    vars(copy).update(options(vars(optimizer)))
    copy.param_groups = [{**options(group), "params": []} for group in optimizer.param_groups]
    return copy
