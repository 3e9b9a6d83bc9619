"""Watches a forward pass through locks, to tell the planner when each parameter is needed."""

import itertools
from typing import Any

import torch

from bucketline._hook.delivery.deferred import gpu
from bucketline._hook.delivery.deferred.aliases import Counts, are_aliased
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import WatchedForward


class FirstUse(Locks):
    are_all_aliased = False

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._watched: list[torch.Tensor] = []

    def begin(self, parameters: list[torch.Tensor], usual: Counts) -> None:
        plain = [each for each in parameters if type(each) is torch.nn.Parameter]
        if plain and not gpu.may_replay_graphs(plain[0].device):
            aliased = are_aliased(plain, itertools.repeat(usual))
            self._watched = [each for each, flag in zip(plain, aliased, strict=True) if not flag]
        self.are_all_aliased = not self._watched
        self.lock(self._watched)
        self._start, self._moments = self._clock.now(), dict[int, Mark]()

    def before_use(self, locked: Any) -> None:
        self.unlock([locked])
        self._moments[id(locked)] = self._clock.now()

    def end(self) -> WatchedForward | None:
        """An unused parameter counts as needed at the end."""
        watched, self._watched = self._watched, []
        if not watched:
            return None
        self.unlock_all()
        now = self._clock.now()
        moments = {id(each): self._moments.get(id(each), now) for each in watched}
        return WatchedForward(self._start, now, moments)
