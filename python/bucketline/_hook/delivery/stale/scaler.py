"""Refuses a GradScaler that the hook was not given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from bucketline._hook.ddp.autograd import after_ddp_has_finished, is_in_backward
from bucketline._hook.ddp.compiler import never_compiled


class ScalerGuard:
    """Until the first update, the gradients are of a subclass that notices being unscaled."""

    def __init__(self, parameters: Sequence[torch.Tensor], scaler: GradScaler | None) -> None:
        class MarkedGradient(torch.Tensor):
            @classmethod
            def __torch_function__(
                cls, func: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                # A scaler notes the optimizer before it unscales the gradients.
                is_given = scaler is not None and getattr(scaler, "_per_optimizer_states", None)
                if func is torch._amp_foreach_non_finite_check_and_unscale_ and not is_given:
                    raise RuntimeError(
                        "staleness=1 has to follow the loss scale, but the hook was not given the "
                        "GradScaler that steps this optimizer; pass it as grad_scaler="
                    )
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})

        self._parameters, self._marked_type = parameters, MarkedGradient

    def mark_gradients(self) -> None:
        if self._parameters and is_in_backward():
            after_ddp_has_finished(lambda: self._retype(torch.Tensor, self._marked_type))

    def remove(self) -> None:
        self._retype(self._marked_type, torch.Tensor)
        self._parameters = ()

    @never_compiled
    def _retype(self, old: type, new: type) -> None:
        for parameter in self._parameters:
            if type(gradient := parameter.grad) is old:
                gradient.__class__ = new
