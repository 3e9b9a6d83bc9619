"""Under staleness, `.grad` is None one step after no rank used the parameter."""

from collections.abc import Iterable, Mapping

import torch

from bucketline._hook.ddp.autograd import after_ddp_has_finished


class UnusedParameters:
    """DDP skips `.grad` by this step's use of a parameter, but the step before has to decide."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], absent: Iterable[str]) -> None:
        self._parameters = parameters
        self.absent = frozenset(absent)  # had no gradient in the step that is pending

    def correct_after_ddp(self, delivered: Mapping[str, torch.Tensor]) -> None:
        """Arranges for `.grad` to be `delivered`, or None where there was no gradient."""
        versions = {name: _version(each.grad) for name, each in self._parameters.items()}

        @torch.no_grad()
        def correct() -> None:
            absent = frozenset(name for name, each in self._parameters.items() if each.grad is None)
            for name, value in delivered.items():
                parameter = self._parameters[name]
                if name in self.absent:
                    parameter.grad = None
                elif parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter).copy_(value)
                elif parameter.grad._version == versions[name]:
                    parameter.grad.copy_(value)
            self.absent = absent

        after_ddp_has_finished(correct)


def _version(gradient: torch.Tensor | None) -> int | None:
    return None if gradient is None else gradient._version
