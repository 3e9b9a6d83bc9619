"""Networks worked out from a link's rate and latency, where none was measured."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from bucketline._catalogue import CATALOGUE, Form
from bucketline._options import FLAT_ALGORITHMS, HIERARCHICAL, check_at_least
from bucketline._planning.model import encoding
from bucketline._planning.model.network import Curve, Network

# A factor of two apart, from 64 bytes to 64 GiB.
_SIZES = (0, *(1 << power for power in range(6, 37)))
# On the wire a frame of 1514 bytes also has a preamble, a checksum and a gap.
_TCP_PAYLOAD = 1448 / 1538
# The sender's time for each message. It is what stops `direct` from scaling to many ranks.
_MESSAGE_COST = 5e-6
# About one tile. For so many bytes the hierarchy's stages take turns, and beyond that they overlap.
_TILE = 2 << 20


@dataclass(frozen=True)
class Link:
    rate: float  # payload bytes a second, each way
    latency: float  # one way

    def __post_init__(self) -> None:
        check_at_least("a link's rate", self.rate, 1)
        check_at_least("a link's latency", self.latency)

    @staticmethod
    def of(gbit: float, latency_us: float) -> "Link":
        return Link(gbit * 1e9 / 8, latency_us * 1e-6)

    def __str__(self) -> str:
        return f"{self.rate * 8 / 1e9:,.4g} Gbit/s of payload, {self.latency * 1e6:,.4g} us latency"


# Round figures for each kind of link, software included. They are not measurements.
LINKS = {
    "1GbE": Link.of(1 * _TCP_PAYLOAD, 50),
    "10GbE": Link.of(10 * _TCP_PAYLOAD, 25),
    "25GbE": Link.of(25 * _TCP_PAYLOAD, 15),
    "100GbE": Link.of(100 * _TCP_PAYLOAD, 10),
    "InfiniBand": Link.of(190, 3),
    "PCIe": Link.of(200, 2),
    "NVLink": Link.of(1900, 1),
}


def linear_network(ranks: int, startup: float, per_byte: float, device: str = "cpu") -> Network:
    """The papers' model: any all-reduce takes `startup` and then `per_byte` for each byte."""
    if ranks == 1:
        return Network(1)
    return Network(ranks, {"auto": _curve(lambda size: startup + per_byte * size)}, device=device)


def link_network(
    ranks: int,
    link: Link,
    ranks_per_host: int = 1,
    local: Link = LINKS["PCIe"],
    device: str = "cpu",
) -> Network:
    """Each host has one `link`, and its own ranks reach each other over `local`."""
    if ranks == 1:
        return Network(1)
    packs = ranks > ranks_per_host
    if not packs:
        link, ranks_per_host = local, 1
    fabric = _Fabric(ranks, link, ranks_per_host, local if ranks_per_host > 1 else link)
    curves = {name: fabric.curve(CATALOGUE.algorithms[name].forms) for name in FLAT_ALGORITHMS}
    if ranks_per_host == 1:
        return Network(ranks, curves, device=device, packs=packs)
    curves[HIERARCHICAL] = fabric.hierarchical_curve()
    # Within a host, gradients travel as they are. They are taken to be float32.
    codec_curves = {
        name: encoding.with_encoding(
            fabric.hierarchical_curve(encoding.shrinkage(name)),
            name,
            Network(ranks, device=device),
            1 / ranks_per_host,
        )
        for name in CATALOGUE.codecs
    }
    return Network(ranks, curves, codec_curves, hosts=fabric.hosts, device=device, packs=True)


def link_behind(network: Network) -> Link:
    """The link that explains the fastest of the measured curves, for small and for large sizes."""
    furthest = max(curve.sizes[-1] for curve in network.curves.values())
    per_byte = min(each.per_byte for each in network.curves.values() if each.sizes[-1] == furthest)
    # No all-reduce makes a link carry less than this for each byte.
    ends = network.hosts if network.hosts and HIERARCHICAL in network.curves else network.ranks
    least_sent = 2 * (ends - 1) / ends
    rate = least_sent / max(per_byte, 1e-15)
    fastest = min(curve.seconds[0] for curve in network.curves.values())
    # The smallest all-reduce is one exchange: a latency, and a message for each further peer.
    further = ends - 2
    return Link(rate, max(fastest - further * _MESSAGE_COST, fastest / (further + 1)))


def _curve(cost: Callable[[int], float]) -> Curve:
    return Curve(_SIZES, tuple(map(cost, _SIZES)))


@dataclass(frozen=True)
class _Fabric:
    """Prices the catalogue's traffic, with neighbouring ranks on one host."""

    ranks: int
    link: Link
    per_host: int
    local: Link

    @property
    def hosts(self) -> int:
        return math.ceil(self.ranks / self.per_host)

    def hierarchical_curve(self, shrinkage: float | None = None) -> Curve:
        """Over the bytes between hosts, of which a codec has left one in `shrinkage`."""
        forms = CATALOGUE.algorithms[HIERARCHICAL].forms
        costs = [
            self._in_levels(form, shrinkage or 1)
            for form in forms
            if form.in_shares or shrinkage is None
        ]
        return _curve(lambda size: min(cost(size) for cost in costs))

    def _in_levels(self, form: Form, shrinkage: float) -> Callable[[int], float]:
        between = _Fabric(self.hosts, self.link, 1, self.link)._all_reduce(form)
        within = _Fabric(self.per_host, self.local, 1, self.local)._all_reduce(form)
        # A whole vector goes to one rank and comes back, where an all-reduce has one exchange.
        passes = 1 if form.in_shares else 2

        def stages(size: int) -> tuple[float, float]:
            return between(size), passes * within(round(size * shrinkage))

        def cost(size: int) -> float:
            first = stages(min(size, round(_TILE / shrinkage)))
            rest = (whole - part for whole, part in zip(stages(size), first, strict=True))
            return sum(first) + max(rest)

        return cost

    def curve(self, forms: Sequence[Form]) -> Curve:
        costs = [self._all_reduce(form) for form in forms]
        return _curve(lambda size: min(cost(size) for cost in costs))

    def _all_reduce(self, form: Form) -> Callable[[int], float]:
        hops, messages, chunks, relays = (
            float(np.interp(self.ranks, CATALOGUE.rank_counts, figures))
            for figures in (form.hops, form.messages, form.chunks, form.relays)
        )
        latency, per_byte = self._mean_hop(form)
        waiting = hops * latency + max(0, messages - hops) * min(latency, _MESSAGE_COST)
        per_byte *= chunks / self.ranks if form.in_shares else chunks
        # Blocks of the best size make the cost of filling a pipeline a geometric mean.
        filling = 2 * math.sqrt(waiting * per_byte) if relays else 0
        return lambda size: waiting + size * per_byte + math.sqrt(size) * filling

    def _mean_hop(self, form: Form) -> tuple[float, float]:
        """Its latency and its time for a byte, which depend on how many hops leave the host."""
        ranks, link, per_host, local = self.ranks, self.link, self.per_host, self.local
        if form.peers == "neighbours":
            latency = (self.hosts * link.latency + (ranks - self.hosts) * local.latency) / ranks
            return latency, 1 / min(link.rate, local.rate)
        if form.peers == "all":
            to_each = max(per_host * (ranks - per_host) / link.rate, (per_host - 1) / local.rate)
            return link.latency, to_each / (ranks - 1)
        gaps = [1 << level for level in range((ranks - 1).bit_length())]
        if not form.in_shares:
            path = [link if gap >= per_host else local for gap in gaps]
            return fmean(each.latency for each in path), fmean(1 / each.rate for each in path)
        # At a level each rank sends this many shares, and as many ranks of a host send to another.
        shares = [min(gap, ranks - gap) for gap in gaps]
        seconds = (sent * max(min(sent, per_host) / link.rate, 1 / local.rate) for sent in shares)
        return link.latency, sum(seconds) / sum(shares)
