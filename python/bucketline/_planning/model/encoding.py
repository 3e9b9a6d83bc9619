"""What a compressed all-reduce costs where none was measured."""

from bucketline import _core
from bucketline._planning.model.network import Curve, Network

# Seconds of encoding and decoding for a byte of float32, with the hook's default error feedback.
# They are rounded measurements.
_ON_CPU = {"fp16": 0.35e-9, "bf16": 0.35e-9, "int8": 0.95e-9}
# A GPU is taken to be bound by its memory, and so to need the time of this many copies.
_COPIES_ON_GPU = {"fp16": 4, "bf16": 4, "int8": 8}
# The processor's own time for a byte that it sends. A slower link leaves it time to encode.
_MOST_SENDING_PER_BYTE = 1e-9


def shrinkage(codec: str) -> float:
    """How many bytes of float32 one encoded byte stands for."""
    cell, sizes = _core.CELL_ELEMENTS, _core.CODECS[codec]
    return 4 * cell / (sizes.element_bytes * cell + sizes.scale_bytes)


def with_encoding(sending: Curve, codec: str, ranks: Network, share: float = 1.0) -> Curve:
    """Both curves are over the encoded bytes. Each of the `ranks` encodes `share` of the vector."""
    rates, unit = (_ON_CPU, 1.0) if ranks.device == "cpu" else (_COPIES_ON_GPU, ranks.pass_per_byte)
    per_byte = rates.get(codec, max(rates.values())) * unit * shrinkage(codec) * share

    def cost(size: int, seconds: float) -> float:
        on_processor = min(seconds, sending.seconds[0] + size * _MOST_SENDING_PER_BYTE)
        return max(seconds, on_processor + size * per_byte)

    return Curve(sending.sizes, tuple(map(cost, sending.sizes, sending.seconds)))
