"""Leaves late parameters out of an optimizer's step, and steps them when they are needed."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from bucketline._hook.delivery.deferred import aliases
from bucketline._hook.delivery.deferred.backlog import Backlog, LateGradient, LateGroup
from bucketline._hook.delivery.deferred.first_use import FirstUse
from bucketline._hook.delivery.optimizer_steps import has_other_step_hooks
from bucketline._hook.record.clock import Mark
from bucketline._hook.record.recorder import Recorder

# Each keeps its state by parameter, and changes nothing else in a step. A subclass may not.
SAFE_IN_PIECES = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adafactor, optim.Muon, optim.Adadelta),
    *(
        optim.Adagrad,
        optim.Adamax,
        optim.ASGD,
        optim.NAdam,
        optim.RAdam,
        optim.RMSprop,
        optim.Rprop,
    ),
)
# Between two backward passes. Another model may go on training after ours has stopped.
_MOST_STEPS_TIMED = 8


class Updates:
    def __init__(self, backlog: Backlog, first_use: FirstUse, recorder: Recorder) -> None:
        self._backlog = backlog
        self._first_use = first_use
        self._recorder = recorder
        self._started: Mark = None
        self._hidden: list[LateGradient] = []

    def before_step(self, optimizer: Optimizer) -> None:
        backlog = self._backlog
        self._unhide()
        self._started = self._recorder.clock.now()
        late = [
            (number, gradient)
            for number, group in enumerate(optimizer.param_groups if backlog.groups else ())
            for parameter in group["params"]
            if (gradient := backlog.by_parameter.get(id(parameter))) is not None
        ]
        if not late:
            return
        if isinstance(optimizer.state, _AwaitedState) or any(each.is_updating for _, each in late):
            backlog.update_all("a second step of the optimizer")
        whole = _why_in_one_piece(optimizer)
        deferred: dict[LateGroup, list[LateGradient]] = {}
        for _, each in late:
            if not each.is_owed or (cause := whole or self._objection(optimizer, each)):
                each.release(cause if each.is_owed else None)
            else:
                deferred.setdefault(each.group, []).append(each)
        if not deferred:
            return
        step = _Step(optimizer, {each: number for number, each in late}, backlog)
        for group, members in deferred.items():
            group.note(step.run, members)
            self._hidden += members
        backlog.updates += len(self._hidden)
        backlog.tables.guard()
        for each in self._hidden:
            each.is_updating = each.is_hidden = True
            each.shares_norm = False
            each.refresh()

    def after_step(self, optimizer: Optimizer) -> None:
        steps = self._recorder.deferral.optimizer_steps
        if self._started is not None and len(steps) < _MOST_STEPS_TIMED:
            steps.append((self._started, self._recorder.clock.now()))
        self._started = None
        if any(each.is_updating for each in self._hidden):
            _AwaitedState(optimizer, self._backlog)
        self._unhide()

    def _unhide(self) -> None:
        while self._hidden:
            self._hidden.pop().is_hidden = False

    def _objection(self, optimizer: Optimizer, late: LateGradient) -> str | None:
        if aliases.is_state_held(optimizer.state, late.parameter):
            return "a kept reference to the optimizer's state"
        return self._first_use.objection_to(late.parameter)


def _why_in_one_piece(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in SAFE_IN_PIECES or optimizer.defaults.get("differentiable"):
        return f"{type(optimizer).__name__}, which is not known to be safe in pieces"
    if has_other_step_hooks(optimizer):
        return "a hook on the optimizer's step"
    if torch._C._is_any_autocast_enabled():
        return "the optimizer's step under autocast"
    if aliases.is_state_table_held(optimizer):
        return "a kept reference to the optimizer's state"
    return None


class _Step:
    """One call of `step`, as it was made: a scheduler and GradScaler move on afterwards."""

    def __init__(
        self, optimizer: Optimizer, group_numbers: dict[LateGradient, int], backlog: Backlog
    ) -> None:
        self._backlog = backlog
        self._group_numbers = group_numbers
        self._state = optimizer.state
        self._groups = [_snapshot(group) for group in optimizer.param_groups]
        # The user's optimizer is left alone, since it may be in the middle of its next step.
        self._twin: Optimizer = object.__new__(type(optimizer))
        vars(self._twin).update(_snapshot(vars(optimizer)), state=None)

    def run(self, gradients: list[LateGradient]) -> None:
        twin = self._twin
        twin.param_groups = [{**group, "params": []} for group in self._groups]
        twin.state = collections.defaultdict(dict)
        try:
            for each in gradients:
                # The parameter stays guarded until it is up to date, for the sake of other threads.
                alias = each.parameter.detach()
                alias.grad = each.values
                twin.param_groups[self._group_numbers[each]]["params"].append(alias)
                twin.state[alias] = self._state[each.parameter]
            type(twin).step.__wrapped__(twin)  # type: ignore[attr-defined]  # without the hooks
        finally:
            twin.param_groups, twin.state = [], collections.defaultdict(dict)
            self._backlog.updates -= len(gradients)
            for each in gradients:
                each.is_updating = False
                each.refresh()


def _snapshot(values: dict[str, Any]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        return value.clone() if isinstance(value, torch.Tensor) else value

    return {
        name: copied(value) for name, value in values.items() if name not in _LISTS_OF_PARAMETERS
    }


_LISTS_OF_PARAMETERS = ("params", "param_names", "param_groups")


def _after_updates(name: str) -> Callable[..., Any]:
    def method(awaited: "_AwaitedState", *arguments: Any, **options: Any) -> Any:
        awaited.backlog.update_all("reading the optimizer's state")
        return getattr(awaited.state, name)(*arguments, **options)

    return method


class _AwaitedState(dict[Any, Any]):
    """Takes the place of `optimizer.state` until the updates are done, and forwards all to it."""

    def __init__(self, optimizer: Optimizer, backlog: Backlog) -> None:
        self.state, self.backlog = optimizer.state, backlog

        def restore() -> None:
            # load_state_dict() may have put another there.
            if optimizer.state is self:
                optimizer.state = self.state

        optimizer.state = self  # type: ignore[assignment]
        backlog.when_updated.append(restore)


_OWN = {"__new__", "__init__", "__getattribute__", "__class_getitem__", "__doc__", "__hash__"}
for _name in vars(dict).keys() - _OWN | {"__reduce_ex__"}:
    setattr(_AwaitedState, _name, _after_updates(_name))
