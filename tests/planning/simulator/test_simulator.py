import itertools
import random

import pytest

from bucketline._planning import (
    PLAN_NAMES,
    Network,
    bytes_sent,
    encoded_bytes,
    make_plan,
    predict,
)
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.simulator import simulation
from bucketline._planning.simulator.simulation import Simulation
from planning.cases import line, linear, plan, random_case, step_of, workload

approx = pytest.approx
# Compute takes 2 + 4 + 1.
MODEL = workload([1, 4], [40, 20], forward=2, rest=1)
APART, TOGETHER = plan([0], [1]), plan([0, 1])


def random_plan(seed, count, **options):
    draw = random.Random(seed)
    stops = sorted({*draw.sample(range(1, count), count // 2), count})
    groups = [range(*span) for span in itertools.pairwise([0, *stops])]
    return plan(*groups, lanes=[draw.randrange(3) for _ in groups], **options)


def test_groups_queue_for_their_lane():
    # The first runs from 1 to 6, and the second from 6 to 9.
    result = predict(MODEL, linear(1, 0.1), APART)
    assert (result.step, result.exposed, result.efficiency) == approx((12, 5, 7 / 12))
    assert [kind for kind, _ in result.critical_path] == [
        *("forward", "backward", "all-reduce", "update")
    ]
    assert [seconds for _, seconds in result.critical_path] == approx([2, 1, 8, 1])
    assert (result.hook_bound, result.limit) == approx((2 + 1 + 6 + 1, 7))
    assert (result.collectives, bytes_sent(APART, MODEL.buckets)) == (2, 60)


@pytest.mark.parametrize(
    ("slowdowns", "expected"),
    [({}, 1 + 8), ({"transfers": 1.5}, 1 + 6), ({"transfers": 1}, 1 + 4), ({"startups": 2}, 2 + 8)],
)
def test_two_lanes_overlap_startups_and_share_the_link(slowdowns, expected):
    model, both = workload([0, 0], [40, 40]), plan([0], [1], lanes=[0, 1])
    assert step_of(model, linear(1, 0.1, **slowdowns), both) == approx(expected)


def test_the_link_caps_the_sum_of_many_transfers():
    model, all_at_once = workload([0] * 4, [10] * 4), plan([0], [1], [2], [3], lanes=range(4))
    assert step_of(model, linear(0, 0.1, transfers=1.5), all_at_once) == approx(3)


def test_sending_takes_time_from_compute():
    # Beside 2 s of sending, compute at half speed loses 1 s. The last group takes 1 s more.
    assert step_of(MODEL, linear(0, 0.05, compute=2), APART) == approx(7 + 1 + 1)
    assert step_of(MODEL, linear(0, 0.05, compute=2, collectives=2), APART) == approx(7 + 2 + 1)
    assert step_of(MODEL, linear(0, 0.05, submit=0.25), APART) == approx(7 + 0.5 + 1)


def test_every_rank_waits_for_a_straggler():
    result = predict(MODEL, linear(0, 0.01, ranks=1024), TOGETHER, Hosts(stragglers=(1.2, 2)))
    assert (result.step, result.exposed) == approx((14.6, 0.6))
    assert result.efficiency == approx(7 / 14.6)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (Hosts(read=5, copy=2), 7.6),
        (Hosts(read=8, copy=2), 10),
        (Hosts(ranks_per_host=4, read=3, copy=1), 13),
        (Hosts(ranks_per_host=16, read=3), 12),
    ],
)
def test_prefetching_hides_data_loading_up_to_a_step(hosts, expected):
    assert step_of(MODEL, linear(0, 0.01), TOGETHER, hosts) == approx(expected)


@pytest.mark.parametrize("wire", [3, 6.9, 7.1, 14])
@pytest.mark.parametrize("groups", [[[0, 1]], [[0], [1]]])
def test_a_stale_step_takes_the_longer_of_compute_and_wire(groups, wire):
    stale = plan(*groups, staleness=1)
    assert step_of(MODEL, linear(0, wire / 60), stale) == approx(max(7, wire))


def test_a_few_stale_steps_tell_the_pace_of_many(monkeypatch):
    for seed in range(20):
        model, network = random_case(seed, 10, takes_from_compute=seed % 2)
        made = make_plan(model, network, lanes=2, staleness=1)
        with monkeypatch.context() as patch:
            patch.setattr(simulation, "PIPELINED_STEPS", 160)
            ends = [t.end for t in Simulation(model, network, made).tasks if t.kind == "other"]
        assert step_of(model, network, made) == approx((ends[-1] - ends[-61]) / 60, rel=0.015), seed


@pytest.mark.parametrize("staleness", [0, 1])
def test_layers_that_are_merged_take_the_same_time(staleness):
    for seed in range(40):
        model, network = random_case(seed, 12, takes_from_compute=seed % 2)
        made = random_plan(seed, 12, staleness=staleness)
        result = predict(model, network, made)
        by_layer = Simulation(model, network, made, by_layer=True)
        assert result.step == approx(by_layer.step, rel=1e-9), seed
        assert sum(seconds for _, seconds in result.critical_path) == approx(result.step)


@pytest.mark.parametrize("compression", [None, "int8"])
def test_no_plan_beats_the_bounds(compression):
    for seed, name, staleness in itertools.product(range(6), PLAN_NAMES, (0, 1)):
        model, network = random_case(seed, 12)
        made = make_plan(
            model, network, name, lanes=2, compression=compression, staleness=staleness
        )
        result = predict(model, network, made)
        assert result.limit <= result.hook_bound * (1 + 1e-9)
        assert (result.limit if staleness else result.hook_bound) <= result.step * (1 + 1e-9)


@pytest.mark.parametrize(
    ("size", "dtype", "compression", "expected"),
    [
        (1024, "float32", None, 1024),
        (1024, "float32", "fp16", 512),
        (1024, "float64", "bf16", 256),
        (1024, "bfloat16", "fp16", 1024),
        (1024, "float32", "int8", 260),
        (1028, "float32", "int8", 265),
        (1024, "complex64", "int8", 260),
    ],
)
def test_encoded_bytes(size, dtype, compression, expected):
    assert encoded_bytes(size, dtype, compression) == expected


def test_a_codec_is_costed_by_its_own_curve_or_as_direct():
    model = workload([0], [1024])
    network = Network(4, {"ring": line(0, 1), "direct": line(0, 2)}, {"int8": line(0, 3)})
    assert step_of(model, network, plan([0], compression="fp16")) == approx(512 * 2)
    assert step_of(model, network, plan([0], compression="int8")) == approx(260 * 3)


@pytest.mark.parametrize(
    ("network", "hosts", "words"),
    [
        (linear(0, 0.001), Hosts(), "compute"),
        (linear(0, 1), Hosts(), "the link's bandwidth"),
        (linear(0, 0.05), Hosts(), "late gradients"),
        (linear(5, 0.001), Hosts(), "latency"),
        (linear(0, 0.05, compute=3, collectives=2), Hosts(), "the processor"),
        (linear(0, 0.001), Hosts(stragglers=(1.5,)), "a straggler"),
        (linear(0, 0.001), Hosts(read=20), "data loading"),
    ],
)
def test_the_bottleneck_is_named(network, hosts, words):
    result = predict(MODEL, network, APART, hosts)
    assert result.bottleneck.startswith(words)
    assert (result.cause == "transfer") == (words in ("the link's bandwidth", "late gradients"))
