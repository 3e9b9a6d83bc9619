"""Measures what the lossless codec would make of a tensor."""

import torch

from bucketline import _core

# A large tensor is judged by this many evenly spread pieces.
_PIECES = 128
_PIECE_BYTES = 8192


def packed_bytes(tensor: torch.Tensor) -> int:
    """Of floating-point values. For a tensor on a GPU it waits for the device."""
    values = tensor.detach().resolve_conj().contiguous().view(-1)
    data = values.view(torch.uint8)
    if not len(data):
        return 0
    if len(data) > _PIECES * _PIECE_BYTES:
        stride = (len(data) - _PIECE_BYTES) // (_PIECES - 1) // 16 * 16  # in whole elements
        data = data.unfold(0, _PIECE_BYTES, stride)
    sample = data.contiguous().cpu().numpy()
    float_bytes = values.element_size() // (2 if values.is_complex() else 1)
    return round(_core.packed_bytes(sample, float_bytes) / sample.nbytes * tensor.nbytes)
