"""What a group costs as a reduce-scatter and all-gathers, and the groups of a plan with costs."""

from collections.abc import Sequence

from bucketline._options import HALVING_ALGORITHMS
from bucketline._planning.model.costs import Cost, CostedGroup, Costs, Halves
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import Bucket, Workload

# About what deferring takes from the training thread of a server's core, with clipping and SGD.
TENSOR_COST = 70e-6
GROUP_COST = 500e-6  # between two layers, when the caches hold none of it


def halving_algorithms(network: Network, allowed: Sequence[str] | None = None) -> list[str]:
    """Those of `allowed` that have halves and a curve."""
    return [name for name in allowed or network.curves if name in ("auto", *HALVING_ALGORITHMS)]


class HalfCosts:
    def __init__(
        self,
        workload: Workload,
        network: Network,
        algorithms: Sequence[str] | None = None,
        compression: str | None = None,
    ) -> None:
        self._workload, self._network = workload, network
        usable = halving_algorithms(network, algorithms) or None
        self.whole = Costs(network, usable, compression, workload.buckets, in_halves=True)

    def half(self, size: int, dtype: str, algorithm: str | None = None) -> Cost:
        """Half the hops and half the bytes of an all-reduce, but no less than one exchange."""
        algorithm, startup, transfer = self.whole.of(size, dtype, algorithm)
        return Cost(algorithm, max(startup / 2, self._network.exchange), transfer / 2)

    def deferring(
        self, group: CostedGroup, share: float, turn: int = 0, algorithm: str | None = None
    ) -> CostedGroup:
        """The group with `share` of its bytes gathered late."""
        workload, dtype = self._workload, group.dtype
        buckets = [workload.buckets[index] for index in group.buckets]
        size = sum(bucket.bytes for bucket in buckets)
        weight = sum(map(self.whole.weight, buckets))
        scatter = self.half(weight, dtype, algorithm)
        late_weight = round(weight * share)
        late = self.half(late_weight, dtype, scatter.algorithm)
        early = self.half(weight - late_weight, dtype, scatter.algorithm) if share < 1 else None
        halves = Halves(
            share=share,
            turn=turn,
            scatter=scatter,
            early=early,
            late=late,
            needed=min(workload.forward, *(bucket.needed or 0.0 for bucket in buckets)),
            update=min(workload.update, workload.rest) * size / max(workload.bytes, 1),
            bookkeeping=GROUP_COST + TENSOR_COST * sum(len(each.parameters) for each in buckets),
            norms=self._network.pass_per_byte * size / self._network.ranks,
        )
        parts = [scatter, late] if early is None else [scatter, early, late]
        startups, transfers = sum(p.startup for p in parts), sum(p.transfer for p in parts)
        cost = Cost(scatter.algorithm, startups, transfers)
        return group._replace(cost=cost, lane=0, halves=halves)


def costed_groups(plan: Plan, workload: Workload, network: Network) -> list[CostedGroup]:
    buckets, groups = workload.buckets, []
    costs = Costs(network, None, plan.compression, buckets)
    halves = HalfCosts(workload, network, None, plan.compression) if plan.defers else None
    for group in plan.groups:
        last = buckets[group.buckets[-1]]
        weight = sum(costs.weight(buckets[index]) for index in group.buckets)
        cost = costs.of(weight, last.dtype, group.algorithm)
        costed = CostedGroup(group.buckets, last.dtype, last.ready, cost, group.lane)
        if halves and group.deferred:
            costed = halves.deferring(costed, group.deferred, group.turn, group.algorithm)
        groups.append(costed)
    return groups


def group_costs(plan: Plan, buckets: Sequence[Bucket], network: Network) -> list[Cost]:
    """A deferred group's cost is that of all its collectives."""
    return [group.cost for group in costed_groups(plan, Workload("", tuple(buckets)), network)]
