"""Finds values that are not finite."""

from collections.abc import Sequence

import torch

from bucketline import _streams

_FLOAT16_MAX = torch.finfo(torch.float16).max


def overflows(buffers: Sequence[torch.Tensor], compression: str | None = None) -> torch.Tensor:
    """Whether a value is inf or NaN, or would be once compressed, as a flag on their device."""
    filled = [each for each in buffers if each.numel()]
    if not filled:
        return torch.tensor(False, device="cpu")
    if _streams.is_gpu(filled[0].device):
        extremes = list(torch._foreach_norm(filled, torch.inf))  # in few launches
    elif compression == "fp16" or any(each.itemsize < 4 for each in filled):
        # A 16-bit sum would overflow, and a wider one would copy the buffer.
        extremes = [end for each in filled for end in torch.aminmax(each)]
    else:
        # A sum shows inf and NaN, in a third of the time that finding the extremes takes.
        extremes = [each.sum() for each in filled]
    largest = torch.stack(extremes).double().abs().max()
    return ~(largest <= _FLOAT16_MAX) if compression == "fp16" else ~largest.isfinite()
