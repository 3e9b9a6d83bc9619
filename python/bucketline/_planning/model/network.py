"""What all-reduces cost on one set of ranks, alone and beside other work."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bucketline._options import ALGORITHMS, CODECS, check_at_least, check_choice, has_levels

Floats = NDArray[np.float64]

# Orders of magnitude, for a device on which no copy was timed.
CPU_PASS_PER_BYTE = 1e-10
_GPU_PASS_PER_BYTE = 1e-12


@dataclass(frozen=True)
class Curve:
    """The time of one all-reduce by its bytes: straight between the points, flat before them."""

    sizes: tuple[int, ...]
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        if not self.sizes or len(self.sizes) != len(self.seconds):
            raise ValueError("a curve needs at least one size, and a time for each")
        for size, seconds in zip(self.sizes, self.seconds, strict=True):
            check_at_least("a size", size)
            check_at_least("a time", seconds)
        if any(left >= right for left, right in itertools.pairwise(self.sizes)):
            raise ValueError("a curve's sizes must rise")
        if any(left > right for left, right in itertools.pairwise(self.seconds)):
            raise ValueError("a curve's times must not fall")

    @staticmethod
    def through(samples: Iterable[tuple[int, float]]) -> "Curve":
        """The curve of measured (bytes, seconds), in any order.

        Noise only adds time, so a sample that a larger one beats is lowered to match it.
        """
        best: dict[int, float] = {}
        for size, seconds in samples:
            best[size] = min(seconds, best.get(size, seconds))
        sizes = sorted(best)
        falling = list(itertools.accumulate((best[size] for size in reversed(sizes)), min))
        return Curve(tuple(sizes), tuple(reversed(falling)))

    @cached_property
    def per_byte(self) -> float:
        """Seconds per byte once the start-up no longer counts. It extends the curve."""
        if len(self.sizes) == 1:
            return self.seconds[0] / max(self.sizes[0], 1)
        # Two points close together would magnify their noise.
        far = max(0, bisect.bisect_right(self.sizes, self.sizes[-1] // 2) - 1)
        slope = (self.seconds[-1] - self.seconds[far]) / (self.sizes[-1] - self.sizes[far])
        # A last stretch flatter than the whole curve is noise, unless it is the whole curve.
        overall = (self.seconds[-1] - self.seconds[0]) / (self.sizes[-1] - self.sizes[0])
        return slope if slope >= overall / 2 else overall

    @property
    def mean_per_byte(self) -> float:
        return self.seconds[-1] / max(self.sizes[-1], 1)

    def __call__(self, size: float) -> float:
        return float(self.at(size))

    def at(self, sizes: Floats | float) -> Floats:
        beyond = np.maximum(sizes - self.sizes[-1], 0) * self.per_byte
        seconds: Floats = np.interp(sizes, *self._points) + beyond
        return seconds

    @cached_property
    def _points(self) -> Floats:
        return np.array([self.sizes, self.seconds])

    def continued_as(self, other: "Curve") -> "Curve":
        """Beyond its own end, it rises as `other` does."""
        further = tuple(size for size in other.sizes if size > self.sizes[-1])
        rises = (max(0.0, other(size) - other(self.sizes[-1])) for size in further)
        return Curve(self.sizes + further, (*self.seconds, *(self.seconds[-1] + r for r in rises)))


def longest(curves: Collection[Curve]) -> list[Curve]:
    """Those that were measured furthest."""
    furthest = max(curve.sizes[-1] for curve in curves)
    return [curve for curve in curves if curve.sizes[-1] == furthest]


@dataclass(frozen=True)
class Interference:
    """How many times as long each kind of work takes beside another; 1 is no slower.

    An all-reduce is a start-up followed by a transfer. The defaults describe a link that one
    transfer fills, served by processors that training does not use.
    """

    startups: float = 1.0  # each of two start-ups at once: time two tiny all-reduces
    transfers: float = 2.0  # each of two transfers at once: time two large all-reduces
    compute: float = 1.0  # compute, while any all-reduce runs
    collectives: float = 1.0  # an all-reduce, while compute runs

    def __post_init__(self) -> None:
        for name, factor in vars(self).items():
            check_at_least(f"the slowdown of {name}", factor, 1)

    def slowdowns(
        self, computing: bool, startups: int, transfers: int
    ) -> tuple[float, float, float]:
        """The slowdown of compute, of a start-up and of a transfer, with these running."""
        # Start-ups that slow each other are using a processor, which transfers need too.
        crowding = self.startups - 1
        # Each transfer has its own top rate, and the link caps their sum.
        sharing = 1.0 if transfers < 2 else transfers * self.transfers / 2
        beside_compute = self.collectives if computing else 1.0
        return (
            self.compute if startups or transfers else 1.0,
            beside_compute * (1 + crowding * max(0, startups + transfers - 1)),
            beside_compute * (sharing + crowding * startups),
        )

    @property
    def link_share(self) -> float:
        """How much of the link one transfer fills. Several at once may fill the rest."""
        return min(1.0, self.transfers / 2)

    @property
    def pace(self) -> float:
        """How long a second's worth of sending takes on the clock of compute, beside it."""
        return self.collectives / self.compute

    @property
    def stolen(self) -> float:
        """The seconds that compute loses to one second's worth of sending beside it."""
        return self.collectives * (1 - 1 / self.compute)


@dataclass(frozen=True)
class Network:
    """The cost curves of `ranks` ranks. Without curves, sending costs nothing.

    `curves` are by algorithm. One that ends before the others is not chosen beyond its end, so a
    probe may drop an algorithm as soon as it falls behind. `codec_curves` are by compression, over
    the encoded bytes; a codec without one is costed by its algorithm, and by what encoding takes
    on `device`. `submit` is the time that the training thread spends on starting one all-reduce.
    `spare_core` is false where sending is work for cores that training already fills. `hosts` is
    given only where there are several, and some have several ranks. `copy_per_byte` is what the
    training thread pays with staleness, which copies the gradients. `packs` is true where
    gradients cross between hosts through the lossless codec. The curves are of unpacked bytes.
    """

    ranks: int
    curves: Mapping[str, Curve] = field(default_factory=dict)
    codec_curves: Mapping[str, Curve] = field(default_factory=dict)
    interference: Interference = Interference()
    submit: float = 0.0
    spare_core: bool = True
    hosts: int | None = None
    device: str = "cpu"
    copy_per_byte: float = 0.0
    packs: bool = False

    def __post_init__(self) -> None:
        check_at_least("ranks", self.ranks, 1)
        check_at_least("the submit time", self.submit)
        check_at_least("the time to copy a byte", self.copy_per_byte)
        if self.hosts is not None and not has_levels(self.ranks, self.hosts):
            raise ValueError(
                f"hosts must be more than 1 and fewer than the {self.ranks} ranks; got {self.hosts}"
            )
        for algorithm in self.curves:
            check_choice("a curve's algorithm", algorithm, ALGORITHMS)
        for codec in self.codec_curves:
            check_choice("a curve's compression", codec, CODECS)

    @property
    def pass_per_byte(self) -> float:
        """For one pass over the device's memory."""
        return self.copy_per_byte or (
            CPU_PASS_PER_BYTE if self.device == "cpu" else _GPU_PASS_PER_BYTE
        )

    @cached_property
    def exchange(self) -> float:
        """The shortest collective: every rank hears from every other once."""
        curves = (*self.curves.values(), *self.codec_curves.values())
        return min((curve.seconds[0] for curve in curves), default=0.0)

    @cached_property
    def contention(self) -> Interference:
        """The slowdowns that apply: `interference`, unless the lack of a core makes them larger."""
        if self.spare_core:
            return self.interference
        # Any two pieces of work take turns, so neither goes at more than half its speed.
        return Interference(*(max(2.0, factor) for factor in astuple(self.interference)))
