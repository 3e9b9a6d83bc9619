"""The cost of reducing one group, and the algorithm that makes it least."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bucketline import _core
from bucketline._options import COMPRESSING_ALGORITHMS, HALVING_ALGORITHMS
from bucketline._planning.model.encoding import encoded_bytes, with_encoding
from bucketline._planning.model.lossless import PackedShare
from bucketline._planning.model.network import Curve, Floats, Network, longest
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import NUMBER_BYTES, Bucket

_DIRECT = "direct"


class Cost(NamedTuple):
    """One collective on its own. The link is idle during the start-up."""

    algorithm: str
    startup: float
    transfer: float

    @property
    def total(self) -> float:
        return self.startup + self.transfer


class Costs:
    """The costs of groups of `buckets` by `algorithms`, or by all that have a curve."""

    def __init__(
        self,
        network: Network,
        algorithms: Sequence[str] | None = None,
        compression: str | None = None,
        buckets: Sequence[Bucket] = (),
        in_halves: bool = False,
    ) -> None:
        self.network, self.compression, self._buckets = network, compression, buckets
        self._algorithms, self._in_halves = algorithms, in_halves
        curves = _curves(network, algorithms, compression)
        # A small probe that fits in a rate limiter's burst looks faster than the link is.
        ends = longest(curves.values())
        self.least_per_byte = min(min(each.per_byte, each.mean_per_byte) for each in ends)
        if not network.spare_core and (size := sum(map(self._encoded, buckets))):
            # Small sizes measure well because the probe's data stays in the caches. Between turns
            # of compute a step's gradients do not, so no group is cheaper by the byte than all.
            self.least_per_byte = max(self.least_per_byte, min(each(size) for each in ends) / size)

        self._curves = _allowed(curves, algorithms if compression is None else None)
        furthest = longest(self._curves.values())[0].sizes[-1]
        self._trusted_up_to = [
            np.inf if each.sizes[-1] == furthest else each.sizes[-1]
            for each in self._curves.values()
        ]
        self._known: dict[tuple[tuple[int, ...], str, float], Cost] = {}
        # What lossless coding leaves to pay for. Rows are algorithms, and columns are buckets.
        self.effective_bytes = np.array(
            [[self._effective(bucket, name) for bucket in buckets] for name in self._curves], float
        )

    @cached_property
    def in_halves(self) -> "Costs":
        """By the algorithms that can run as a reduce-scatter and an all-gather."""
        usable = halving_algorithms(self.network, self._algorithms) or None
        return Costs(self.network, usable, self.compression, self._buckets, in_halves=True)

    def of(self, indices: Sequence[int], algorithm: str = "auto", share: float = 1.0) -> Cost:
        """Of `share` of these buckets, by `algorithm`, or by the fastest if that has no curve."""
        key = tuple(indices), algorithm, share
        if key not in self._known:
            cost = self._cost(*key)
            self._known[key] = self._known[key[0], cost.algorithm, share] = cost
        return self._known[key]

    def _cost(self, indices: tuple[int, ...], algorithm: str, share: float) -> Cost:
        dtype, names = self._buckets[indices[0]].dtype, list(self._curves)
        sizes = (self.effective_bytes[:, list(indices)].sum(1) * share).round()
        if algorithm not in names:
            algorithm = names[self.totals(sizes, dtype).argmin()]
        curve = self._curves[algorithm]
        sent = encoded_bytes(int(sizes[names.index(algorithm)]), dtype, self.compression)
        total = max(curve(sent), sent * self.least_per_byte)
        transfer = min(total, sent * max(curve.per_byte, self.least_per_byte))
        return Cost(algorithm, total - transfer, transfer)

    def totals(self, sizes: Floats, dtype: str) -> Floats:
        """The time of all-reduces by their effective bytes. Both have a row for each algorithm."""
        sent = encoded_bytes(sizes, dtype, self.compression)
        rows = zip(self._curves.values(), self._trusted_up_to, sent, strict=True)
        totals = [np.where(row <= end, curve.at(row), np.inf) for curve, end, row in rows]
        return np.maximum(totals, sent * self.least_per_byte)

    def _effective(self, bucket: Bucket, algorithm: str) -> int:
        """The bytes that would take as long unpacked as the bucket does with lossless coding."""
        if not (self.network.packs and self.least_per_byte) or algorithm == "nccl":
            return bucket.bytes
        size, bits = 0.0, 8 * NUMBER_BYTES[bucket.dtype]
        for parameter in bucket.parameters:
            if parameter.packed is None:
                size += parameter.bytes
                continue
            share = PackedShare(parameter.packed_share, bits, self.compression is not None)
            if algorithm in COMPRESSING_ALGORITHMS:  # none of them passes partial sums on
                sent = share.sent_directly(self.network, self._in_halves)
            else:
                sent = share.sent_in_partial_sums(self.network.ranks)
            size += parameter.bytes * share.paid_for(sent, self.least_per_byte)
        return round(size)

    def _encoded(self, bucket: Bucket) -> int:
        return encoded_bytes(bucket.bytes, bucket.dtype, self.compression)


def bytes_sent(plan: Plan, buckets: Sequence[Bucket]) -> int:
    """The gradients of one step, after compression."""
    return sum(
        encoded_bytes(group.bytes(buckets), group.dtype(buckets), plan.compression)
        for group in plan.groups
    )


def halving_algorithms(network: Network, allowed: Sequence[str] | None = None) -> list[str]:
    """Those of `allowed`, or of all that have a curve, that can run in halves."""
    return [name for name in allowed or network.curves if name in ("auto", *HALVING_ALGORITHMS)]


def _curves(
    network: Network, algorithms: Sequence[str] | None, compression: str | None
) -> dict[str, Curve]:
    requested, free = algorithms[0] if algorithms else "auto", Curve((0,), (0.0,))
    curves = dict(network.curves)
    if compression is None:
        if network.packs and network.hosts is None and curves:
            # `direct` sends the same raw bytes as a ring, and they pack better. So it is priced as
            # the fastest algorithm is, beyond the sizes at which it was measured itself.
            best = min(longest(curves.values()), key=lambda each: each.seconds[-1])
            curves[_DIRECT] = curves.get(_DIRECT, best).continued_as(best)
        return curves or {requested: free}
    # One that was asked for stands, since a network that was not measured does not know its hosts.
    algorithm = requested
    if requested not in _core.COMPRESSING_ALGORITHMS:
        algorithm = _core.compressing_algorithm("auto", network.ranks, network.hosts or 1)
    if compression in network.codec_curves or not curves:
        return {algorithm: network.codec_curves.get(compression, free)}
    # Where its own curve stops early, one that was measured to the end is the best estimate.
    exact = max(curves, key=lambda name: (curves[name].sizes[-1], name == algorithm))
    return {algorithm: with_encoding(curves[exact], compression, network)}


def _allowed(curves: dict[str, Curve], algorithms: Sequence[str] | None) -> dict[str, Curve]:
    allowed = {name: curve for name, curve in curves.items() if name in (algorithms or curves)}
    if not allowed:
        raise ValueError(
            f"no cost was measured for {' or '.join(algorithms or ())}, "
            f"only for {', '.join(curves)}"
        )
    return allowed
