"""What a deferred group costs, as a reduce-scatter and all-gathers."""

from typing import NamedTuple

from bucketline._planning.model.costs import Cost, Costs
from bucketline._planning.model.plan import Group
from bucketline._planning.model.workload import Workload

# The processor time that deferring adds: the mean of the benchmark's section overlap-processor.
TENSOR_COST = 27e-6
GROUP_COST = 500e-6  # between two layers, when the caches hold none of it


class Halves(NamedTuple):
    scatter: Cost
    early: Cost | None  # the all-gather that follows at once
    late: Cost
    needed: float  # seconds into the forward pass
    update: float  # the group's part of the optimizer's step
    bookkeeping: float  # what deferring adds to that
    norms: float  # reading this rank's share


def halves_of(group: Group, workload: Workload, costs: Costs) -> Halves:
    costs, network = costs.in_halves, costs.network
    buckets = [workload.buckets[index] for index in group.buckets]
    size = group.bytes(workload.buckets)

    def half(share: float, algorithm: str) -> Cost:
        """Half the hops and half the bytes of an all-reduce, but no less than one exchange."""
        whole = costs.of(group.buckets, algorithm, share)
        return Cost(whole.algorithm, max(whole.startup / 2, network.exchange), whole.transfer / 2)

    scatter = half(1, group.algorithm)
    return Halves(
        scatter=scatter,
        early=half(1 - group.deferred, scatter.algorithm) if group.deferred < 1 else None,
        late=half(group.deferred, scatter.algorithm),
        needed=min(workload.forward, *(bucket.needed or 0.0 for bucket in buckets)),
        update=min(workload.update, workload.rest) * size / max(workload.bytes, 1),
        bookkeeping=GROUP_COST + TENSOR_COST * sum(len(each.parameters) for each in buckets),
        norms=network.pass_per_byte * size / network.ranks,
    )
