"""Step times that no plan can beat."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bucketline._planning.model.costs import Costs
from bucketline._planning.model.encoding import shrinkage
from bucketline._planning.model.network import Network
from bucketline._planning.model.workload import Workload


class Bounds(NamedTuple):
    wire: float  # all gradients at the link's full rate
    hook: float  # each gradient leaves when ready and pays for its bytes alone
    forward: float  # the same, with all-gathers in the next forward pass where they fit
    limit: float  # the longer of compute and wire; it takes staleness to reach it


class Deadlines:
    """Hands out a link's time as late as it can, which leaves the most for every other deadline."""

    def __init__(self, deadlines: Iterable[float]) -> None:
        self._ends = sorted({deadline for deadline in deadlines if deadline > 0})
        self._free = [end - start for start, end in itertools.pairwise([0.0, *self._ends])]

    def room(self, deadline: float, wanted: float) -> float:
        """How much of `wanted` is still free before `deadline`."""
        found, index = 0.0, bisect.bisect_right(self._ends, deadline)
        while index and found < wanted:
            index -= 1
            found += self._free[index]
        return min(found, wanted)

    def take(self, deadline: float, seconds: float) -> None:
        stop = index = bisect.bisect_right(self._ends, deadline)
        while index and seconds >= self._free[index - 1]:
            index -= 1
            seconds -= self._free[index]
        if index:
            self._free[index - 1] -= seconds
        del self._ends[index:stop], self._free[index:stop]


def bounds(workload: Workload, network: Network, compression: str | None = None) -> Bounds:
    buckets = workload.buckets
    costs = Costs(network, None, compression, buckets)
    per_byte = costs.least_per_byte * network.contention.link_share
    seconds = [
        size / shrinkage(compression, bucket.dtype) * per_byte
        for bucket, size in zip(buckets, costs.effective_bytes.min(0).tolist(), strict=True)
    ]
    wire, hook = sum(seconds), _step(workload, seconds)

    # The last buckets defer first, since every earlier bucket's delay includes theirs.
    # Making forward wait cannot help: each second that it waits saves at most one after backward.
    forward, rest = workload.forward, workload.rest
    deadlines = [0.0 if b.needed is None else rest + min(b.needed, forward) for b in buckets]
    link = Deadlines(deadlines)
    for index in reversed(range(len(buckets))):
        late = link.room(deadlines[index], seconds[index] / 2)
        link.take(deadlines[index], late)
        seconds[index] -= late
    return Bounds(wire, hook, _step(workload, seconds), max(workload.compute, wire))


def _step(workload: Workload, seconds: Sequence[float]) -> float:
    end = 0.0
    for bucket, sending in zip(workload.buckets, seconds, strict=True):
        end = max(end, bucket.ready) + sending
    return end + workload.outside_backward
