"""What the planner and the simulator make of gradients that the lossless codec shrinks."""

import dataclasses
import json
from pathlib import Path

import pytest

from bucketline._cli import main
from bucketline._planning import (
    STOCK_DDP,
    Bucket,
    Costs,
    Curve,
    Network,
    Parameter,
    Profile,
    Workload,
    format_profile,
    make_plan,
    parse_profile,
    predict,
)
from bucketline._planning.formats.trace_file import Layer, load_layers, parse_layers, save_layers
from bucketline._planning.model.links import LINKS, Link, link_network
from bucketline._planning.planners.comparison import Comparison

SAMPLE = Path(__file__).parents[2] / "samples" / "layers-packed.csv"
SIZE = 40_000_000
SLOW = Link.of(0.3, 50)
# What is left of real gradients.
DENSE, AUTOCAST, EMBEDDING = 27 / 32, 11 / 32, 0.01


def _workload(*shares):
    buckets = (
        Bucket((Parameter(f"p{at}", SIZE, packed=share and round(SIZE * share)),), ready=at * 0.01)
        for at, share in enumerate(shares, 1)
    )
    return Workload("model", tuple(buckets), forward=0.01)


def _left(share, network, compression=None):
    """Of the time for an all-reduce."""

    def seconds(workload):
        return Costs(network, None, compression, workload.buckets).of([0]).total

    return seconds(_workload(share)) / seconds(_workload(None))


def test_two_ranks_pay_for_their_own_packed_bytes():
    assert _left(AUTOCAST, link_network(2, SLOW)) == pytest.approx(AUTOCAST, rel=0.01)


def test_sums_are_longer_but_never_longer_than_dense_values():
    # BERT's gradients take 11.0 bits, and their sums over 4 ranks 16.4.
    assert _left(AUTOCAST, link_network(4, SLOW)) == pytest.approx((11 + 16.4) / 64, rel=0.05)
    assert _left(DENSE, link_network(64, SLOW)) == pytest.approx(DENSE, rel=0.02)


@pytest.mark.parametrize(
    ("ranks", "options", "is_direct"),
    [
        (32, {}, True),
        (64, {}, False),
        (64, {"overlap_forward": True}, False),
        (64, {"algorithms": ["direct"]}, True),
        (64, {"compression": "int8"}, True),
    ],
)
def test_a_large_job_connects_all_pairs_only_if_asked_to(ranks, options, is_direct):
    plan = make_plan(_workload(EMBEDDING).with_first_uses(), link_network(ranks, SLOW), **options)
    assert {group.algorithm == "direct" for group in plan.groups} == {is_direct}


def test_under_a_lossy_codec_only_zeros_count():
    network = link_network(2, SLOW)
    assert _left(AUTOCAST, network, compression="int8") == 1
    assert _left(EMBEDDING, network, compression="int8") < 0.1


@pytest.mark.parametrize(
    "network", [link_network(2, LINKS["100GbE"]), link_network(2, SLOW, 2, local=SLOW)]
)
def test_nothing_is_saved_on_a_fast_link_or_within_a_host(network):
    assert _left(AUTOCAST, network) == 1


@pytest.mark.parametrize(("share", "algorithm"), [(AUTOCAST, "direct"), (DENSE, "ring")])
def test_a_slower_algorithm_wins_where_it_sends_fewer_sums(share, algorithm):
    curves = {
        "ring": Curve((0, SIZE), (1e-4, 1.0)),
        "direct": Curve((0, SIZE), (1e-4, 1.05)),
    }
    plan = make_plan(_workload(share), Network(4, curves, packs=True))
    assert plan.groups[0].algorithm == algorithm


@pytest.mark.parametrize("direct", [{}, {"direct": Curve((64 << 10, 256 << 10), (1e-3, 6e-3))}])
def test_direct_is_not_judged_by_a_probe_that_ran_out_of_time(direct):
    # From 4 busy hosts at 1 Gbit/s. The last slope of `direct` is twice the link's.
    ring = Curve((64 << 10, 256 << 10, 4 << 20, 16 << 20), (2.9e-3, 6.3e-3, 55e-3, 212e-3))
    plan = make_plan(_workload(AUTOCAST), Network(4, {"ring": ring, **direct}, packs=True))
    assert plan.groups[0].algorithm == "direct"


def test_each_group_is_judged_by_its_own_gradients():
    curves = {"ring": Curve((0, SIZE), (1e-4, 1.0)), "direct": Curve((0, SIZE), (1e-4, 1.05))}
    plan = make_plan(_workload(*[DENSE] * 9, AUTOCAST), Network(4, curves, packs=True), "wfbp")
    assert [group.algorithm for group in plan.groups] == ["ring"] * 9 + ["direct"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_stock_ddp_sends_every_byte(ranks):
    network = link_network(ranks, SLOW)
    packed, plain = (
        Comparison(workload, network, lanes=1)
        for workload in (_workload(AUTOCAST, EMBEDDING), _workload(None, None))
    )
    assert packed.rows()[:2] == plain.rows()[:2]
    assert packed.predictions[STOCK_DDP].step == plain.predictions[STOCK_DDP].step
    assert packed.auto.hook_bound <= packed.auto.step < packed.fp16_hook / 1.8


def test_a_profile_keeps_what_the_prediction_needs():
    workload, network = _workload(AUTOCAST, None), link_network(2, SLOW)
    plan = make_plan(workload, network)
    loaded = parse_profile(format_profile(Profile(workload, network, plan)), "profile")
    step = predict(loaded.workload, loaded.network, plan).step
    assert step == predict(workload, network, plan).step
    assert step < predict(workload, dataclasses.replace(network, packs=False), plan).step


def test_a_trace_may_give_packed_bytes_for_any_of_its_layers(tmp_path):
    layers = [Layer("a", 0.001, 0.002, 400, packed=0), Layer("b", 0.001, 0.002, 400)]
    save_layers(layers, "cpu", tmp_path / "layers.csv")
    assert load_layers(tmp_path / "layers.csv") == layers


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [("401", "is 401, more than its 400 bytes"), ("-1", "is negative"), ("half", "is not a num")],
)
def test_wrong_packed_bytes_are_refused(cell, complaint):
    with pytest.raises(ValueError, match=f"row 2: packed_bytes {complaint}"):
        parse_layers(f"name,forward_ms,backward_ms,bytes,packed_bytes\na,1,2,400,{cell}\n", "trace")


def test_simulate_predicts_the_gain_from_a_trace(capsys):
    assert main(["simulate", str(SAMPLE), "--ranks", "2", "--gbit", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["packed_bytes"] == 301_440 + 809_984 + 65_536
    verdict = printed["verdict"]
    assert verdict["answer"] == "yes"
    assert verdict["step_ms"] < verdict["best_bucket_size_ms"] / 4
