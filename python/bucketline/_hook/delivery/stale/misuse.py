"""Refuses training loops whose gradients would go wrong a step late."""

from collections.abc import Sequence

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import optimizer as optimizers

from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.stale.scaler import ScalerGuard

# A loop shows its habits early, and a hook on every optimizer is not free.
_WATCHED_PASSES = 100
_LONGEST_CYCLE = 16
# Fewer could be a loop that happens to skip a bad batch twice.
_REPEATS = 3


class LoopGuard:
    """Watches which optimizers follow each backward pass."""

    def __init__(self, parameters: Sequence[torch.Tensor], scaler: GradScaler | None) -> None:
        self._ids = set(map(id, parameters))
        self._scaler = scaler
        self._scale = 0.0
        self._stepped: set[int] = set()  # the optimizers, since the last pass
        self._history: list[set[int]] = []
        self.scaler_guard = ScalerGuard(parameters, scaler)
        self._handles = [optimizers.register_optimizer_step_pre_hook(self._note_step)]

    def note_pass(self) -> None:
        if not self._handles:
            return
        stepped, self._stepped = self._stepped, set()
        scale, self._scale = self._scale, 1.0 if self._scaler is None else self._scaler.get_scale()
        # A scaler lowers its scale when it has skipped an update.
        if scale and self._scale >= scale:
            self._history.append(stepped)
        if _takes_turns(self._history):
            raise RuntimeError(
                "staleness=1 hands each backward pass the gradients of the one before, but this "
                "module's passes take turns between optimizers, or between an update and none, as "
                "in a GAN. Use staleness=0 for this module. If the passes are parts of one step, "
                "run all but the last under ddp.no_sync()"
            )
        if len(self._history) == _WATCHED_PASSES:
            self.remove()

    def remove(self) -> None:
        self.scaler_guard.remove()
        while self._handles:
            self._handles.pop().remove()

    @never_compiled
    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        own = (id(each) for group in optimizer.param_groups for each in group["params"])
        if self._ids.isdisjoint(own):
            return
        self._stepped.add(id(optimizer))
        self.scaler_guard.remove()


def _takes_turns(history: Sequence[set[int]]) -> bool:
    cycles = (history[-length:] for length in range(2, _LONGEST_CYCLE + 1))
    return any(
        history[-len(cycle) * _REPEATS :] == list(cycle) * _REPEATS
        for cycle in cycles
        if any(each != cycle[0] for each in cycle)
    )
