"""What compression leaves of the gradients, and what it costs where that was not measured."""

from typing import TypeVar

from bucketline import _core
from bucketline._planning.model.network import Curve, Floats, Network
from bucketline._planning.model.workload import NUMBER_BYTES

_Size = TypeVar("_Size", int, Floats)

# Seconds of encoding and decoding for a byte of float32, with the hook's default error feedback.
# They are rounded measurements.
_ON_CPU = {"fp16": 0.35e-9, "bf16": 0.35e-9, "int8": 0.95e-9, "int4": 1.2e-9}
# A GPU is taken to be bound by its memory, and so to need the time of this many copies.
_COPIES_ON_GPU = {"fp16": 4, "bf16": 4, "int8": 8, "int4": 8}
# The processor's own time for a byte that it sends. A slower link leaves it time to encode.
_MOST_SENDING_PER_BYTE = 1e-9


def encoded_bytes(size: _Size, dtype: str, compression: str | None) -> _Size:
    """What `size` bytes of gradients become on the wire."""
    if compression is None:
        return size
    numbers = -(-size // NUMBER_BYTES[dtype])
    codec, cells = _core.CODECS[compression], -(-numbers // _core.CELL_ELEMENTS)
    return numbers * codec.element_bits // 8 + cells * codec.scale_bytes


def shrinkage(compression: str | None, dtype: str = "float32") -> float:
    """How many bytes of gradients one encoded byte stands for."""
    cell = _core.CELL_ELEMENTS * NUMBER_BYTES[dtype]
    return cell / encoded_bytes(cell, dtype, compression)


def with_encoding(sending: Curve, codec: str, ranks: Network, share: float = 1.0) -> Curve:
    """Both curves are over the encoded bytes. Each of the `ranks` encodes `share` of the vector."""
    rates, unit = (_ON_CPU, 1.0) if ranks.device == "cpu" else (_COPIES_ON_GPU, ranks.pass_per_byte)
    per_byte = rates.get(codec, max(rates.values())) * unit * shrinkage(codec) * share

    def cost(size: int, seconds: float) -> float:
        # Where the cores set the pace, a codec only gives them more to do.
        least = seconds if ranks.spare_core else sending(round(size * shrinkage(codec)))
        on_processor = min(seconds, sending.seconds[0] + size * _MOST_SENDING_PER_BYTE)
        return max(least, on_processor + size * per_byte)

    return Curve(sending.sizes, tuple(map(cost, sending.sizes, sending.seconds)))
