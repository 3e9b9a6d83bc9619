"""What the lossless codec leaves of a bucket, estimated from one rank's own gradients."""

import math

from bucketline._options import COMPRESSING_ALGORITHMS
from bucketline._planning.model.network import Network
from bucketline._planning.model.workload import NUMBER_BYTES, Parameter

# The processor's seconds for a byte of an all-reduce. A link faster than that is not packed for.
_PER_PACKED_BYTE = 1e-9
_PER_ZERO_BYTE = 0.25e-9
# Rounded measurements of real gradients: the fewest bits of a value that is not zero, the bits
# that even a dense one saves, and how a short one grows each time the terms of a sum double.
_FEWEST_BITS = 10.5
_BITS_ALWAYS_SAVED = 4.7
_GROWTH = 0.25
# They send each rank's or host's own values to whoever adds them, and no partial sums.
_UNMIXED = COMPRESSING_ALGORITHMS


class Packing:
    """The share of a parameter's bytes that an all-reduce still has to pay for.

    `per_byte` is the link's time for a byte. `in_halves` rules out that two ranks swap whole
    vectors. Under `compression` only the zeros are counted as saved.
    """

    def __init__(
        self, network: Network, per_byte: float, compression: str | None, in_halves: bool
    ) -> None:
        self._ranks, self._hosts = network.ranks, network.hosts or network.ranks
        self._per_byte = per_byte if network.packs else 0.0
        self._is_compressed = compression is not None
        self._swaps = network.ranks == 2 and not in_halves and not self._is_compressed

    def share(self, parameter: Parameter, dtype: str, algorithm: str = "auto") -> float:
        if parameter.packed is None or not self._per_byte or algorithm == "nccl":
            return 1.0
        own, bits = min(1.0, parameter.packed / max(parameter.bytes, 1)), 8 * NUMBER_BYTES[dtype]
        nonzero = min(1.0, own * bits / _FEWEST_BITS)

        def of_sum(terms: float) -> float:
            # Each rank is taken to fill other rows, which errs towards more bytes.
            filled = 1 - math.pow(1 - nonzero, terms)
            if self._is_compressed or not nonzero:
                return filled
            grown = own / nonzero * filled * (1 + _GROWTH * math.log2(terms))
            return min(grown, max(own, 1 - _BITS_ALWAYS_SAVED / bits))

        ranks = self._ranks
        if algorithm not in _UNMIXED:
            first_half = (of_sum(1) + (ranks - 2) * of_sum((ranks + 1) / 2)) / (ranks - 1)
            sent = (first_half + of_sum(ranks)) / 2
        else:
            sent = of_sum(1) if self._swaps else (of_sum(ranks / self._hosts) + of_sum(ranks)) / 2
        on_processor = nonzero * _PER_PACKED_BYTE + (1 - nonzero) * _PER_ZERO_BYTE
        return min(1.0, max(sent, on_processor / self._per_byte))
