"""Error feedback: what compression rounded away in one step is added in the next."""

from collections.abc import Sequence

import torch

from bucketline._ddp.store import Store

_FLOAT16_MAX = torch.finfo(torch.float16).max


class Feedback:
    """This rank's rounding errors, in units of the loss scale `scale`."""

    def __init__(self) -> None:
        self.residuals = Store()
        self.scale = 1.0

    def follow(self, scale: float) -> None:
        self.residuals.scale(scale / self.scale)
        self.scale = scale


def overflows(buffers: Sequence[torch.Tensor], compression: str | None = None) -> bool:
    """Whether a value is inf or NaN, or would be once compressed. It waits for the device."""
    if compression == "fp16":
        ends = [end.double() for each in buffers if each.numel() for end in torch.aminmax(each)]
        return bool(ends) and not torch.stack(ends).abs().max() <= _FLOAT16_MAX
    # A sum shows both, in a third of the time that finding the extremes takes.
    sums = [each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in buffers]
    return bool(sums) and not torch.stack(sums).isfinite().all()
