"""Watches a forward pass, to learn when each parameter is needed and which can be deferred."""

from collections.abc import Iterator

import torch
from torch.autograd.graph import Node
from torch.nn.parallel.distributed import _find_tensors

from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery.deferred import aliases, guards
from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import WatchedForward

_UNSEEN = "a parameter whose use cannot be seen"
_ALIASED = "a kept alias of a parameter, such as a state_dict()"


class _Watcher:
    """The keeper of a parameter until its first use."""

    def __init__(self, parameter: torch.Tensor, clock: Clock) -> None:
        self.parameter, self._clock = parameter, clock
        self.moment: Mark = None
        self.next_node = 0  # the number of the first autograd node that was made after it was seen
        self.stream: torch.cuda.Stream | None = None

    def before_use(self, cause: str) -> None:
        guards.unguard(self.parameter)
        self.moment, self.next_node = self._clock.now(), torch._C._autograd._get_sequence_nr()
        self.stream = _current_stream(self.parameter)

    def gradient_for(self, reader: guards.Reader) -> torch.Tensor | None:
        return guards.real_gradient(self.parameter)

    def forget_gradient(self) -> None:
        """Only the values are watched."""


class FirstUse:
    """A parameter can wait only if a guard has been seen to notice it before it is used."""

    def __init__(self, module: DdpModule, tables: guards.Tables, clock: Clock) -> None:
        self._module, self._tables, self._clock = module, tables, clock
        self._watchers: dict[int, _Watcher] = {}
        self._aliased: set[int] = set()
        self._start: Mark = None
        self.has_watched = False
        self.noticed: set[int] = set()  # by id
        self.missed: set[int] = set()

    def objection_to(self, parameter: torch.Tensor) -> str | None:
        """Why its update cannot wait."""
        if id(parameter) not in self.noticed:
            return _UNSEEN
        if aliases.is_parameter_aliased(parameter, self._module.holders_of_a_parameter):
            return _ALIASED
        return None

    @property
    def objection_to_all(self) -> str | None:
        if not self.noticed:
            return "no forward pass has shown when the parameters are used"
        if self.noticed <= self._aliased:
            return "every parameter has an alias, as from a state_dict() that is kept"
        return None

    def begin(self) -> None:
        self._start = self._clock.now()
        holders = self._module.holders_of_a_parameter
        parameters = list(filter(guards.can_guard, self._module.dense))
        self._aliased = {
            id(each) for each in parameters if aliases.is_parameter_aliased(each, holders)
        }
        for parameter in parameters:
            watcher = self._watchers[id(parameter)] = _Watcher(parameter, self._clock)
            guards.guard(parameter, watcher, values=True)
        self._tables.guard()

    def end(self, output: object) -> WatchedForward | None:
        """An unused parameter counts as needed at the end."""
        if not (watchers := self.cancel()):
            return None
        now = self._clock.now()
        seen = {key: each for key, each in watchers.items() if each.moment is not None}
        # Walking the graph takes time, so it is done only for news.
        if not self.has_watched or seen.keys() - self.noticed - self.missed:
            self.has_watched = True
            for parameter, user in _uses(output):
                watcher = seen.get(id(parameter))
                if watcher is None or user._sequence_nr() < watcher.next_node:
                    self.missed.add(id(parameter))
        for key, each in seen.items():
            # Its group's update would not be ordered before a use on another stream.
            if each.stream != _current_stream(each.parameter):
                self.missed.add(key)
        self.noticed = (self.noticed | seen.keys()) - self.missed
        kept = watchers.keys() - self.missed - self._aliased
        moments = {key: seen[key].moment if key in seen else now for key in kept}
        return WatchedForward(self._start, now, moments)

    def cancel(self) -> dict[int, _Watcher]:
        watchers, self._watchers = self._watchers, {}
        for each in watchers.values():
            guards.unguard(each.parameter)
        if watchers:
            self._tables.unguard()
        return watchers


def _current_stream(parameter: torch.Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(parameter.device) if parameter.is_cuda else None


def _uses(output: object) -> Iterator[tuple[torch.Tensor, Node]]:
    """Each leaf of the autograd graph, with each node that took it."""
    todo = [each.grad_fn for each in _find_tensors(output) if each.grad_fn is not None]
    visited = set(todo)
    while todo:
        node = todo.pop()
        for earlier, _ in node.next_functions:
            if hasattr(earlier, "variable"):
                yield earlier.variable, node
            elif earlier is not None and earlier not in visited:
                visited.add(earlier)
                todo.append(earlier)
