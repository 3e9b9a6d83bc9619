"""Moves the update of Lightning's `WeightAveraging` behind the next forward pass.

Right after the optimizer's step it would wait for every deferred update. After the forward pass
the weights are the same, and none is pending.
"""

from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging

from bucketline._hook.delivery.deferred.locks import Locks


class LateAverage:
    """The average is locked meanwhile, so whoever reads it sets the update off."""

    def __init__(self, callback: WeightAveraging) -> None:
        self._locks = Locks(lambda _: self.catch_up())
        self._callback = callback
        self._model: Any = None
        vars(callback)["on_train_batch_end"] = self._on_train_batch_end

    @staticmethod
    def serves(callback: object) -> bool:
        return getattr(type(callback), "on_train_batch_end", None) is (
            WeightAveraging.on_train_batch_end
        )

    def catch_up(self) -> None:
        model, self._model = self._model, None
        if model is not None:
            self._locks.unlock_all()
            self._average.update_parameters(model)

    def remove(self) -> None:
        del vars(self._callback)["on_train_batch_end"]
        self.catch_up()

    def update_parameters(self, model: torch.nn.Module) -> None:
        """The callback asks for this in place of the average's own."""
        if all(issubclass(type(each), torch.Tensor) for each in model.parameters()):
            self._average.update_parameters(model)  # nothing is pending
            return
        buffers = [each.clone() for each in model.buffers()]  # the forward pass changes them
        self._model = SimpleNamespace(parameters=model.parameters, buffers=lambda: buffers)
        self._locks.lock([*self._average.parameters(), *self._average.buffers()])

    def _on_train_batch_end(self, *arguments: Any) -> None:
        self.catch_up()
        callback: Any = self._callback
        self._average, callback._average_model = callback._average_model, self
        try:
            WeightAveraging.on_train_batch_end(callback, *arguments)
        finally:
            callback._average_model = self._average
