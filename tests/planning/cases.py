"""Workloads and networks for the planning tests: written out, or drawn at random."""

import dataclasses
import itertools
import random
from pathlib import Path

from bucketline._planning import (
    Bucket,
    Costs,
    Curve,
    Group,
    Interference,
    Network,
    Parameter,
    Plan,
    Workload,
)
from bucketline._planning.model.hosts import EQUAL_HOSTS
from bucketline._planning.simulator.simulation import Simulation

SAMPLES = Path(__file__).parents[1] / "samples"
MIB = 1 << 20


def workload(ready, sizes, dtypes=None, forward=0.0, rest=0.0, model="model"):
    dtypes = dtypes or ["float32"] * len(sizes)
    buckets = (
        Bucket((Parameter(f"p{index}", size),), dtype, time)
        for index, (time, size, dtype) in enumerate(zip(ready, sizes, dtypes, strict=True))
    )
    return Workload(model, tuple(buckets), forward, rest)


def needed_at(model, needs):
    pairs = zip(model.buckets, needs, strict=True)
    buckets = tuple(dataclasses.replace(bucket, needed=need) for bucket, need in pairs)
    return dataclasses.replace(model, buckets=buckets)


def line(startup, per_byte):
    return Curve((0, 1 << 30), (startup, startup + per_byte * (1 << 30)))


def linear(startup, per_byte, ranks=4, submit=0.0, **slowdowns):
    curves = {"ring": line(startup, per_byte)}
    return Network(ranks, curves, interference=Interference(**slowdowns), submit=submit)


def plan(*groups, lanes=None, **options):
    lanes = lanes or [0] * len(groups)
    pairs = zip(groups, lanes, strict=True)
    return Plan("test", tuple(Group(tuple(group), lane) for group, lane in pairs), **options)


def deferring(plan, shares, turns=None):
    settings = zip(plan.groups, shares, turns or [0] * len(shares), strict=True)
    groups = (
        dataclasses.replace(each, deferred=share, turn=turn) for each, share, turn in settings
    )
    return dataclasses.replace(plan, groups=tuple(groups))


def groups_of(plan):
    return [list(group.buckets) for group in plan.groups]


def step_of(workload, network, plan, hosts=EQUAL_HOSTS):
    return Simulation(workload, network, plan, hosts).step


def cost_of(size, network, compression=None, algorithms=None):
    """Of one all-reduce of float32."""
    return Costs(network, algorithms, compression, workload([0], [size]).buckets).of([0])


def random_case(seed, count, *, dtypes=("float32",), takes_from_compute=False):
    """The wire takes from a tenth of the backward pass to three times as long."""
    draw = random.Random(seed)
    gaps = [draw.choice([0, 1, 1, 4]) * draw.expovariate(count / 0.1) for _ in range(count)]
    sizes = [4 * int(draw.lognormvariate(10, 2)) for _ in range(count)]
    kinds = [draw.choice(dtypes) for _ in range(count)]
    model = workload(itertools.accumulate(gaps), sizes, kinds, forward=0.05, rest=0.01)

    per_byte = 0.15 * 10 ** draw.uniform(-1, 0.5) / model.bytes
    startup = 0.15 / count * 10 ** draw.uniform(-1.5, 0.5)
    curves = {}
    for name in ("ring", "direct", "tree"):
        own_startup, own_rate = startup * draw.uniform(0.5, 2), per_byte * draw.uniform(1, 1.5)
        curves[name] = Curve.through(
            (size, (own_startup + own_rate * size) * draw.uniform(1, 1.2))
            for size in (4**power for power in range(2, 14))
        )
    slowdowns = {"startups": draw.uniform(1, 1.5), "transfers": draw.uniform(1.4, 2.1)}
    if takes_from_compute:
        slowdowns |= {"compute": draw.uniform(1, 1.8), "collectives": draw.uniform(1, 1.8)}
    submit = takes_from_compute * startup * draw.uniform(0, 0.4)
    return model, Network(4, curves, interference=Interference(**slowdowns), submit=submit)
