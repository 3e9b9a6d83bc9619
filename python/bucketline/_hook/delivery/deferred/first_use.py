"""Watches a forward pass through locks, to tell the planner when each parameter is needed."""

import torch

from bucketline._hook.delivery.deferred import gpu
from bucketline._hook.delivery.deferred.aliases import Counts, has_alias
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import WatchedForward


class FirstUse:
    are_all_aliased = False

    def __init__(self, clock: Clock) -> None:
        self._clock, self._locks = clock, Locks(self._note)
        self._watched: list[torch.Tensor] = []

    def begin(self, parameters: list[torch.Tensor], usual: Counts) -> None:
        plain = [each for each in parameters if type(each) is torch.nn.Parameter]
        if plain and not gpu.may_replay_graphs(plain[0].device):
            has_any = has_alias(plain, usual)
            self._watched = [each for each in plain if not (has_any and has_alias([each], usual))]
        self.are_all_aliased = not self._watched
        self._start, self._moments = self._clock.now(), dict[int, Mark]()
        self._locks.lock(self._watched)

    def end(self) -> WatchedForward | None:
        """An unused parameter counts as needed at the end."""
        watched, self._watched = self._watched, []
        if not watched:
            return None
        self._locks.unlock_all()
        now = self._clock.now()
        moments = {id(each): self._moments.get(id(each), now) for each in watched}
        return WatchedForward(self._start, now, moments)

    def _note(self, parameter: object) -> None:
        self._moments[id(parameter)] = self._clock.now()
