"""Step times that no plan can beat."""

from collections.abc import Sequence
from typing import NamedTuple

from bucketline._planning.model.costs import Costs, encoded_bytes
from bucketline._planning.model.network import Network
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.deadlines import Deadlines


class Bounds(NamedTuple):
    wire: float  # all gradients at the link's full rate
    hook: float  # each gradient leaves when ready and pays for its bytes alone
    forward: float  # the same, with all-gathers in the next forward pass where they fit
    limit: float  # the longer of compute and wire; it takes staleness to reach it


def bounds(workload: Workload, network: Network, compression: str | None = None) -> Bounds:
    # Over a large size, so that each bucket is not charged for a part-filled int8 cell.
    sample = 1 << 30
    costs = Costs(network, None, compression)
    per_byte = costs.sustained * network.contention.link_share
    seconds = [
        costs.weight(bucket) * encoded_bytes(sample, bucket.dtype, compression) / sample * per_byte
        for bucket in workload.buckets
    ]
    wire = sum(seconds)
    forward = _step(workload, _left_in_backward(workload, seconds))
    return Bounds(wire, _step(workload, seconds), forward, max(workload.compute, wire))


def _step(workload: Workload, seconds: Sequence[float]) -> float:
    end = 0.0
    for bucket, sending in zip(workload.buckets, seconds, strict=True):
        end = max(end, bucket.ready) + sending
    return end + workload.outside_backward


def _left_in_backward(workload: Workload, seconds: Sequence[float]) -> list[float]:
    """The last buckets defer first, since every earlier bucket's delay includes theirs.

    Making forward wait cannot help: each second that it waits saves at most one after backward.
    """
    deadlines = [
        0.0 if bucket.needed is None else workload.rest + min(bucket.needed, workload.forward)
        for bucket in workload.buckets
    ]
    link, left = Deadlines(deadlines), list(seconds)
    for index in reversed(range(len(left))):
        late = link.room(deadlines[index], seconds[index] / 2)
        link.take(deadlines[index], late)
        left[index] -= late
    return left
