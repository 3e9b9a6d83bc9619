"""The cost of reducing one group, and the algorithm that makes it least."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bucketline import _core
from bucketline._planning.model.encoding import shrinkage, with_encoding
from bucketline._planning.model.network import Curve, Network, sustained_per_byte
from bucketline._planning.model.packing import Packing
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import NUMBER_BYTES, Bucket

Floats = NDArray[np.float64]
_Size = TypeVar("_Size", int, Floats)

_LARGEST = 1 << 62
_WORTH_EXTENDING = 1.05  # times the bytes of `direct`


def encoded_bytes(size: _Size, dtype: str, compression: str | None) -> _Size:
    """What `size` bytes of gradients become on the wire."""
    if compression is None:
        return size
    numbers = -(-size // NUMBER_BYTES[dtype])
    codec, cells = _core.CODECS[compression], -(-numbers // _core.CELL_ELEMENTS)
    return numbers * codec.element_bytes + cells * codec.scale_bytes


class Cost(NamedTuple):
    """One all-reduce on its own. The link is idle during the start-up."""

    algorithm: str
    startup: float
    transfer: float

    @property
    def total(self) -> float:
        return self.startup + self.transfer

    def slowed(self, factor: float) -> "Cost":
        return Cost(self.algorithm, self.startup * factor, self.transfer * factor)


class Halves(NamedTuple):
    """The collectives of a deferred group, and what it asks of the training thread."""

    share: float
    turn: int
    scatter: Cost
    early: Cost | None  # the all-gather that follows at once
    late: Cost
    needed: float
    update: float  # its part of the optimizer's step
    bookkeeping: float  # what deferring adds to that
    norms: float  # reading this rank's share


class CostedGroup(NamedTuple):
    """A group with its ready time and its cost worked out."""

    buckets: tuple[int, ...]
    dtype: str
    ready: float
    cost: Cost
    lane: int = 0
    halves: Halves | None = None  # if it is deferred; `cost` is then their sum

    @property
    def before_norms(self) -> float:
        """The part of its cost that the end of the backward pass waits for."""
        return self.cost.total - (self.halves.late.total if self.halves else 0.0)

    def slowed(self, factor: float) -> "CostedGroup":
        """On a link that takes `factor` times as long."""
        buckets, dtype, ready, cost, lane, halves = self
        if halves:
            halves = halves._replace(
                scatter=halves.scatter.slowed(factor),
                early=halves.early.slowed(factor) if halves.early else None,
                late=halves.late.slowed(factor),
            )
        return CostedGroup(buckets, dtype, ready, cost.slowed(factor), lane, halves)


class Costs:
    """The costs of groups of `buckets`, by the sum of their `weight`."""

    def __init__(
        self,
        network: Network,
        algorithms: Sequence[str] | None = None,
        compression: str | None = None,
        buckets: Sequence[Bucket] = (),
        in_halves: bool = False,
    ) -> None:
        self.network = network
        self.compression = compression
        self._curves = _usable_curves(network, algorithms, compression)
        self._unmeasured = (
            _compressing(network, algorithms) if compression else (algorithms or ["auto"])[0]
        )
        furthest = max((curve.sizes[-1] for curve in self._curves.values()), default=0)
        self._trusted_up_to = {
            name: np.inf if curve.sizes[-1] == furthest else curve.sizes[-1]
            for name, curve in self._curves.items()
        }
        # A small probe that fits in a rate limiter's burst looks faster than the link is.
        everything = _usable_curves(network, None, compression).values()
        self.sustained = sustained_per_byte(everything)
        self._packing = Packing(network, self.sustained, compression, in_halves)
        if network.packs and (least := sum(map(self.weight, buckets))):
            for name, curve in self._curves.items():
                own = sum(self.weight(bucket, name) for bucket in buckets)
                self._curves[name] = curve.with_dearer_bytes(max(1.0, own / least))
                # The probe follows only its favourite to the end, and knows nothing of packing.
                if own > _WORTH_EXTENDING * least and "direct" in self._curves:
                    self._trusted_up_to["direct"] = np.inf
        self._known: dict[tuple[int, str, str], Cost] = {}
        # Small sizes measure well because the probe's data stays in the caches. Between turns of
        # compute a step's gradients do not, so no group is cheaper by the byte than all together.
        self._least_per_byte: dict[str, float] = {}
        for dtype in () if network.spare_core else {bucket.dtype for bucket in buckets}:
            size = sum(self.weight(bucket) for bucket in buckets if bucket.dtype == dtype)
            self._least_per_byte[dtype] = self.of(size, dtype).total / max(size, 1)

    def weight(self, bucket: Bucket, algorithm: str = "auto") -> int:
        """The bytes that would take as long unpacked as the bucket does with lossless coding."""
        if not self.network.packs:
            return bucket.bytes
        share = self._packing.share
        return round(sum(p.bytes * share(p, bucket.dtype, algorithm) for p in bucket.parameters))

    def of(self, size: int, dtype: str, algorithm: str | None = None) -> Cost:
        """The cost by `algorithm`, or by the fastest where that has no curve."""
        key = (size, dtype, algorithm or "")
        if key not in self._known:
            cost = self._cost(encoded_bytes(size, dtype, self.compression), algorithm)
            if dtype in self._least_per_byte:
                least = size * self._least_per_byte[dtype] - cost.startup
                cost = cost._replace(transfer=max(cost.transfer, least))
            self._known[key] = cost
        return self._known[key]

    def totals(self, sizes: Floats, dtype: str) -> Floats:
        """`of(size, dtype).total` for many sizes at once."""
        sent = encoded_bytes(sizes, dtype, self.compression)
        totals: Floats = np.maximum(np.interp(sent, *self._fastest_curve), sent * self.sustained)
        if dtype in self._least_per_byte:
            return np.maximum(totals, sizes * self._least_per_byte[dtype])
        return totals

    @cached_property
    def _fastest_curve(self) -> tuple[Floats, Floats]:
        """The points of the least of all curves, which also bends wherever two of them cross."""
        curves = self._curves.values()
        bends = {0, _LARGEST, *(size for curve in curves for size in curve.sizes)}
        bends |= {curve.sizes[-1] + 1 for curve in curves}
        for low, high in itertools.pairwise(sorted(bends)):
            for one, other in itertools.combinations(curves, 2):
                before, after = one(low) - other(low), one(high) - other(high)
                if before * after < 0:
                    crossing = low + int((high - low) * before / (before - after))
                    bends |= {crossing, crossing + 1}
        sizes = sorted(bends)
        seconds = [self._fastest(size)[1] for size in sizes]
        return np.array(sizes, np.float64), np.array(seconds)

    def _cost(self, sent: int, algorithm: str | None) -> Cost:
        if not self._curves:
            return Cost(algorithm or self._unmeasured, 0.0, 0.0)
        if algorithm is not None and algorithm in self._curves:
            total = self._curves[algorithm](sent)
        else:
            algorithm, total = self._fastest(sent)
        total = max(total, sent * self.sustained)
        transfer = min(total, sent * max(self._curves[algorithm].per_byte, self.sustained))
        return Cost(algorithm, total - transfer, transfer)

    def _fastest(self, sent: int) -> tuple[str, float]:
        algorithm, total = "", np.inf if self._curves else 0.0
        for name, curve in self._curves.items():
            if sent <= self._trusted_up_to[name] and (seconds := curve(sent)) < total:
                algorithm, total = name, seconds
        return algorithm, total


def bytes_sent(plan: Plan, buckets: Sequence[Bucket]) -> int:
    """The gradients of one step, after compression."""
    return sum(
        encoded_bytes(group.bytes(buckets), group.dtype(buckets), plan.compression)
        for group in plan.groups
    )


def _compressing(network: Network, algorithms: Sequence[str] | None) -> str:
    requested = algorithms[0] if algorithms and len(algorithms) == 1 else "auto"
    return _core.compressing_algorithm(requested, network.ranks, network.hosts or 1)


def _estimated(network: Network, exact: Curve, codec: str) -> Curve:
    curve = with_encoding(exact, codec, network)
    if network.spare_core:
        return curve
    # The cores set the pace, and a codec only gives them more to do.
    sizes = (round(size * shrinkage(codec)) for size in curve.sizes)
    return Curve(curve.sizes, tuple(map(max, curve.seconds, map(exact, sizes))))


def _usable_curves(
    network: Network, algorithms: Sequence[str] | None, compression: str | None
) -> dict[str, Curve]:
    curves = dict(network.curves)
    if compression is not None:
        algorithm = _compressing(network, algorithms)
        if compression in network.codec_curves:
            return {algorithm: network.codec_curves[compression]}
        # Where its own curve stops early, one that was measured to the end is the best estimate.
        names = sorted(curves, key=lambda name: (-curves[name].sizes[-1], name != algorithm))
        if not names:
            return {}
        return {algorithm: _estimated(network, curves[names[0]], compression)}
    if algorithms is None or not curves:
        return curves
    allowed = {name: curve for name, curve in curves.items() if name in algorithms}
    if not allowed:
        raise ValueError(
            f"no cost was measured for {' or '.join(algorithms)}, only for {', '.join(curves)}"
        )
    return allowed
