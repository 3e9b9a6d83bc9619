"""What lossless coding leaves of a gradient, estimated from one rank's own values."""

import math

from bucketline._planning.model.network import Network

# The processor's seconds for a byte of an all-reduce. A link faster than that is not packed for.
_PER_PACKED_BYTE = 1e-9
_PER_ZERO_BYTE = 0.5e-9
# Rounded measurements of real gradients: the fewest bits of a value that is not zero, the bits
# that even a dense one saves, and how a short one grows each time the terms of a sum double.
_FEWEST_BITS = 10.5
_BITS_ALWAYS_SAVED = 4.7
_GROWTH = 0.25


class PackedShare:
    """A gradient of `bits` a value, of whose bytes lossless coding leaves the share `own`.

    Of `compressed` values, only the zeros count as saved.
    """

    def __init__(self, own: float, bits: int, compressed: bool = False) -> None:
        self._own, self._bits, self._compressed = own, bits, compressed
        self._nonzero = min(1.0, own * bits / _FEWEST_BITS)

    def of_sum(self, terms: float) -> float:
        """What is left of the sum of so many such gradients."""
        # Each is taken to fill other rows, which errs towards more bytes.
        filled = 1 - math.pow(1 - self._nonzero, terms)
        if self._compressed or not filled:
            return filled
        grown = self._own / self._nonzero * filled * (1 + _GROWTH * math.log2(terms))
        return min(grown, max(self._own, 1 - _BITS_ALWAYS_SAVED / self._bits))

    def sent_directly(self, network: Network, in_halves: bool) -> float:
        """Each host's own values go to whoever adds them, and the total comes back."""
        ranks = network.ranks
        if ranks == 2 and not in_halves and not self._compressed:
            return self.of_sum(1)  # two ranks swap their vectors
        return (self.of_sum(ranks / (network.hosts or ranks)) + self.of_sum(ranks)) / 2

    def sent_in_partial_sums(self, ranks: int) -> float:
        """As round a ring, where a sum gains a term at each hop."""
        summing = (self.of_sum(1) + (ranks - 2) * self.of_sum((ranks + 1) / 2)) / (ranks - 1)
        return (summing + self.of_sum(ranks)) / 2

    def paid_for(self, sent: float, per_byte: float) -> float:
        """The share of the link's time, at `per_byte`, unless the processor is the slower."""
        packing = self._nonzero * _PER_PACKED_BYTE + (1 - self._nonzero) * _PER_ZERO_BYTE
        return min(1.0, max(sent, packing / per_byte))
