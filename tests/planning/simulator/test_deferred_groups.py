import dataclasses
import itertools
import random

import pytest

from bucketline._planning import Costs, Curve, Group, Network, predict
from bucketline._planning.model import halves
from bucketline._planning.model.encoding import with_encoding
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.simulator.bounds import bounds
from bucketline._planning.simulator.simulation import Simulation
from planning.cases import (
    deferring,
    line,
    linear,
    needed_at,
    plan,
    random_case,
    step_of,
    workload,
)

approx = pytest.approx
# Compute takes 4 + 4 + 1. On LINK a half of the first bucket takes 2, and one of the second 1.
MODEL = needed_at(workload([1, 4], [40, 20], forward=4, rest=1), [3, 0])
LINK = linear(0, 0.1)
APART = plan([0], [1])


def halves_on(network, group):
    return halves.halves_of(group, MODEL, Costs(network, buckets=MODEL.buckets))


@pytest.fixture(autouse=True)
def free_bookkeeping(monkeypatch):
    for name in ("TENSOR_COST", "GROUP_COST"):
        monkeypatch.setattr(halves, name, 0.0)
    monkeypatch.setattr("bucketline._planning.model.network.CPU_PASS_PER_BYTE", 0.0)


@pytest.mark.parametrize(
    ("shares", "turns", "exposed", "hidden"),
    [
        ((0, 0), (0, 0), 3, 0),
        ((1, 0), (0, 0), 2, 2),
        ((0.25, 0), (0, 0), 2.5, 0.5),
        ((1, 1), (1, 0), 1, 3),
        # The second bucket is needed first, and now waits for the other's all-gather.
        ((1, 1), (0, 1), 1 + 2, 1),
    ],
)
def test_late_all_gathers_run_beside_the_next_step(shares, turns, exposed, hidden):
    result = predict(MODEL, LINK, deferring(APART, shares, turns))
    assert (result.step, result.exposed, result.hidden) == approx((9 + exposed, exposed, hidden))
    assert sum(seconds for _, seconds in result.critical_path) == approx(result.step)


def test_a_deferred_update_no_longer_hides_its_own_all_gather():
    both = deferring(APART, (1, 1), (1, 0))
    assert step_of(dataclasses.replace(MODEL, update=0.75), LINK, both) == approx(10 + 0.75)
    assert step_of(dataclasses.replace(MODEL, update=50), LINK, both) == approx(10 + 1)


def test_deferring_costs_the_training_thread(monkeypatch):
    for name, seconds in (("TENSOR_COST", 0.1), ("GROUP_COST", 0.2)):
        monkeypatch.setattr(halves, name, seconds)
    link = dataclasses.replace(LINK, copy_per_byte=0.01)
    assert step_of(MODEL, link, deferring(APART, (1, 0))) == approx(11 + 0.1 + 0.2 + 0.01 * 40 / 4)


def test_a_gpus_norms_and_codecs_are_priced_by_its_memory():
    def prices(copy_per_byte):
        free = {"direct": Curve((1, 1 << 20), (0.0, 0.0))}
        gpu = Network(4, free, device="cuda", copy_per_byte=copy_per_byte)
        halved = halves_on(gpu, Group((0,), deferred=1))
        return halved.norms, with_encoding(free["direct"], "fp16", gpu)(1 << 20)

    assert prices(2e-12) == approx((2e-12 * 40 / 4, 4 * 2e-12 * (2 << 20)), rel=1e-6, abs=0)
    assert prices(0) == prices(1e-12)


def test_a_half_has_half_the_hops_but_at_least_one_exchange():
    def startups(network, share):
        costs = [*filter(None, halves_on(network, Group((0, 1), 0, "ring", share))[:3])]
        assert sum(cost.transfer for cost in costs) == approx(6)
        return sum(cost.startup for cost in costs)

    with_direct = Network(4, {"ring": line(6, 0.1), "direct": line(1, 0.2)})
    assert (startups(with_direct, 1), startups(with_direct, 0.5)) == approx((2 * 3, 3 * 3))
    assert startups(linear(6, 0.1), 1) == approx(2 * 6)


def test_the_timeline_has_halves_and_waits_inside_forward():
    made = deferring(APART, (0.5, 1), (0, 1))
    model = dataclasses.replace(MODEL, update=0.6)
    events = [e for e in Simulation(model, LINK, made, Hosts(), by_layer=True).events() if e.step]
    in_order = sorted((e for e in events if e.step == 1), key=lambda e: (e.start, e.end))
    assert [e.kind for e in in_order if e.track == "compute"] == [
        *("wait", "update", "forward", "update", "forward"),
        *("backward", "backward", "wait", "other"),
    ]
    assert [
        (e.kind, e.name, e.details and e.details["bytes"]) for e in in_order if e.track != "compute"
    ] == [
        ("reduce-scatter", "group 0", 40),
        ("all-gather", "group 0", 20),
        ("reduce-scatter", "group 1", 20),
        ("all-reduce", "norms", None),
        ("all-gather", "group 0", 20),
        ("all-gather", "group 1", 20),
    ]


@pytest.mark.parametrize(
    ("needs", "rest", "expected"),
    [((3, 0), 1, 10), ((3, 0), 0, 8 + 2), ((0.5, 0), 0, 8 + 2.5), ((None, None), 1, 12)],
)
def test_the_forward_bound(needs, rest, expected):
    model = needed_at(dataclasses.replace(MODEL, rest=rest), needs)
    assert bounds(model, LINK).forward == approx(expected)


def test_no_shares_or_turns_beat_the_forward_bound():
    for seed in range(60):
        draw = random.Random(seed)
        model, network = random_case(seed, 8, takes_from_compute=seed % 2)
        model = needed_at(model, [draw.uniform(0, 0.06) for _ in range(8)])
        stops = sorted({*draw.sample(range(1, 8), 5), 8})
        groups = [range(*span) for span in itertools.pairwise([0, *stops])]
        shares = [draw.choice([0, 1, 1, draw.random()]) for _ in groups]
        made = deferring(plan(*groups), shares, draw.sample(range(6), 6))
        result = predict(model, network, made)
        assert result.limit - 1e-12 <= result.forward_bound <= min(result.step, result.hook_bound)
        by_layer = Simulation(model, network, made, Hosts(), by_layer=True)
        assert by_layer.step == approx(result.step), seed


@pytest.mark.parametrize(
    ("hosts", "expected"), [(Hosts(stragglers=(2,)), 18 + 1), (Hosts(read=3, copy=1), 10)]
)
def test_stragglers_and_prefetching(hosts, expected):
    assert step_of(MODEL, LINK, deferring(APART, (1, 1), (1, 0)), hosts) == approx(expected)
