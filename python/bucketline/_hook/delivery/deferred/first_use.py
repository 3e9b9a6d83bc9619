"""Watches a forward pass through locks, to tell the planner when each parameter is needed."""

from collections.abc import Sequence
from typing import Any

import torch

from bucketline._hook.delivery.deferred.aliases import Counts, is_aliased
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import WatchedForward


class FirstUse(Locks):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._moments: dict[int, Mark] = {}
        self.watched: list[torch.Tensor] = []
        self.are_all_aliased = False

    def begin(self, parameters: Sequence[torch.Tensor], usual: Counts) -> None:
        self.watched = [
            each
            for each in parameters
            if type(each) is torch.nn.Parameter
            and not is_aliased(each, each.untyped_storage(), usual)
        ]
        self.are_all_aliased = not self.watched
        self.lock(*self.watched)
        self._start, self._moments = self._clock.now(), {}

    def before_use(self, locked: Any) -> None:
        self.unlock(locked)
        self._moments[id(locked)] = self._clock.now()

    def end(self) -> WatchedForward | None:
        """An unused parameter counts as needed at the end."""
        watched, self.watched = self.watched, []
        if not watched:
            return None
        self.unlock_all()
        now = self._clock.now()
        moments = {id(each): self._moments.get(id(each), now) for each in watched}
        return WatchedForward(self._start, now, moments)
