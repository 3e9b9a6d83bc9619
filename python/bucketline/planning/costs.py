"""The cost of reducing one group, and the algorithm that makes it least."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bucketline.planning.network import Curve, Network
from bucketline.planning.workload import NUMBER_BYTES

Floats = NDArray[np.float64]
_Size = TypeVar("_Size", int, Floats)

_INT8_BLOCK = 256
_INT8_SCALE_BYTES = 4


def encoded_bytes(size: _Size, dtype: str, compression: str | None) -> _Size:
    """What `size` bytes of gradients become on the wire."""
    if compression is None:
        return size
    numbers = -(-size // NUMBER_BYTES[dtype])
    if compression == "int8":
        return numbers + _INT8_SCALE_BYTES * -(-numbers // _INT8_BLOCK)
    return numbers * 2


class Cost(NamedTuple):
    """One all-reduce on its own. The link is idle during the start-up."""

    algorithm: str
    startup: float
    transfer: float

    @property
    def total(self) -> float:
        return self.startup + self.transfer


class Costs:
    def __init__(
        self,
        network: Network,
        algorithms: Sequence[str] | None = None,
        compression: str | None = None,
    ) -> None:
        self.network = network
        self.compression = compression
        self._curves = _usable_curves(network, algorithms, compression)
        self._unmeasured = "direct" if compression else algorithms[0] if algorithms else "auto"
        furthest = max((curve.sizes[-1] for curve in self._curves.values()), default=0)
        self._trusted_up_to = {
            name: np.inf if curve.sizes[-1] == furthest else curve.sizes[-1]
            for name, curve in self._curves.items()
        }
        self._known: dict[tuple[int, str, str], Cost] = {}

    def of(self, size: int, dtype: str, algorithm: str | None = None) -> Cost:
        """The cost by `algorithm`, or by the fastest where that has no curve."""
        key = (size, dtype, algorithm or "")
        if key not in self._known:
            self._known[key] = self._cost(encoded_bytes(size, dtype, self.compression), algorithm)
        return self._known[key]

    def totals(self, sizes: Floats, dtype: str) -> Floats:
        """`of(size, dtype).total` for many sizes at once."""
        sent = encoded_bytes(sizes, dtype, self.compression)
        best = np.full_like(sent, np.inf if self._curves else 0)
        largest = sent.max()
        for name, curve in self._curves.items():
            seconds = np.interp(sent, curve.sizes, curve.seconds)
            if largest > self._trusted_up_to[name]:
                seconds[sent > curve.sizes[-1]] = np.inf
            elif largest > curve.sizes[-1]:
                seconds += np.maximum(sent - curve.sizes[-1], 0) * curve.per_byte
            np.minimum(best, seconds, out=best)
        return best

    def _cost(self, sent: int, algorithm: str | None) -> Cost:
        if not self._curves:
            return Cost(algorithm or self._unmeasured, 0.0, 0.0)
        if algorithm is None or algorithm not in self._curves:
            trusted = (name for name, limit in self._trusted_up_to.items() if sent <= limit)
            algorithm = min(trusted, key=lambda name: self._curves[name](sent))
        curve = self._curves[algorithm]
        total = curve(sent)
        transfer = min(total, sent * curve.per_byte)
        return Cost(algorithm, total - transfer, transfer)


def _usable_curves(
    network: Network, algorithms: Sequence[str] | None, compression: str | None
) -> dict[str, Curve]:
    curves = dict(network.curves)
    if compression is not None:
        if compression in network.codec_curves:
            return {"direct": network.codec_curves[compression]}
        # Where `direct` was not measured to the end, the curve that was is the best estimate.
        names = sorted(curves, key=lambda name: (-curves[name].sizes[-1], name != "direct"))
        return {"direct": curves[names[0]]} if names else {}
    if algorithms is None or not curves:
        return curves
    allowed = {name: curve for name, curve in curves.items() if name in algorithms}
    if not allowed:
        raise ValueError(
            f"no cost was measured for {' or '.join(algorithms)}, only for {', '.join(curves)}"
        )
    return allowed
