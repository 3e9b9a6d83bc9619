"""The step of stock DDP: as it comes, with its best bucket size, and with its fp16 hook."""

import dataclasses
from typing import NamedTuple

from bucketline._planning.model.costs import Costs
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import NUMBER_BYTES, Bucket, Parameter, Workload
from bucketline._planning.planners import (
    STOCK_DDP,
    make_plan,
    plan_of,
    stock_algorithms,
    stock_network,
)
from bucketline._planning.planners.problem import Problem
from bucketline._planning.planners.rules import fixed_size
from bucketline._planning.simulator.simulation import Simulation

_BUCKET_CAPS_MB = (400, 200, 100, 50, 25, 16, 8, 4, 2, 1, 0.5, 0.25)


class Rivals(NamedTuple):
    stock: float
    best_buckets: float
    fp16_hook: float
    bucket_cap_mb: float | None  # of `best_buckets`; None where no cap beats the default

    @property
    def by_name(self) -> dict[str, float]:
        cap = (
            "the default" if self.bucket_cap_mb is None else f"bucket_cap_mb={self.bucket_cap_mb:g}"
        )
        return {
            "stock DDP": self.stock,
            f"its best bucket size ({cap})": self.best_buckets,
            "its fp16 hook": self.fp16_hook,
        }


def rivals(workload: Workload, network: Network, hosts: Hosts) -> Rivals:
    """They have our costs by the flat algorithms, and their casts are free, which flatters them."""
    network = stock_network(network)

    def step(plan: Plan, sent: Workload = workload) -> float:
        return Simulation(sent, network, plan, hosts).step

    stock = make_plan(workload, network, STOCK_DDP)
    steps: dict[float | None, float] = {None: step(stock)}
    costs = Costs(network, stock_algorithms(network), None, workload.buckets)
    problem = Problem(workload, costs, lanes=1, staleness=0)
    for cap in _BUCKET_CAPS_MB:
        steps[cap] = step(plan_of(STOCK_DDP, fixed_size(problem, int(cap * 2**20))))
    best = min(steps, key=lambda cap: round(steps[cap], 9))

    halved = dataclasses.replace(workload, buckets=tuple(map(_in_16_bits, workload.buckets)))
    problem = Problem(halved, Costs(network, stock_algorithms(network), None, halved.buckets), 1, 0)
    cast = plan_of(STOCK_DDP, [problem.group(group.buckets) for group in stock.groups])
    return Rivals(steps[None], steps[best], step(cast, halved), best)


def _in_16_bits(bucket: Bucket) -> Bucket:
    size = bucket.bytes * 2 // NUMBER_BYTES[bucket.dtype]
    return dataclasses.replace(bucket, parameters=(Parameter(bucket.name, size),))
