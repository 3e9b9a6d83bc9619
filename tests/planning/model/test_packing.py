"""What the planner and the simulator make of gradients that the lossless codec shrinks."""

import dataclasses
import json
from pathlib import Path

import pytest

from bucketline._cli import main
from bucketline._planning import (
    STOCK_DDP,
    Bucket,
    Curve,
    Network,
    Parameter,
    Profile,
    Workload,
    format_profile,
    group_costs,
    make_plan,
    parse_profile,
    predict,
)
from bucketline._planning.formats.trace_file import Layer, load_layers, parse_layers, save_layers
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.model.links import LINKS, Link, link_network
from bucketline._planning.planners.comparison import compare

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


def _left(share, network, **options):
    """Of the time for an all-reduce."""

    def seconds(workload):
        plan = make_plan(workload, network, "single", **options)
        return group_costs(plan, workload.buckets, network)[0].total

    return seconds(_workload(share)) / seconds(_workload(None))


def test_two_ranks_pay_for_their_own_packed_bytes():
    assert _left(AUTOCAST, link_network(2, SLOW)) == pytest.approx(AUTOCAST, rel=0.01)


def test_sums_are_longer_but_never_longer_than_dense_values():
    # BERT's gradients take 11.0 bits, and their sums over 4 ranks 16.4.
    assert _left(AUTOCAST, link_network(4, SLOW)) == pytest.approx((11 + 16.4) / 64, rel=0.05)
    assert _left(DENSE, link_network(64, SLOW)) == pytest.approx(DENSE, rel=0.02)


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
        "direct": Curve((0, SIZE // 20), (1e-4, 1.05 / 20)),
    }
    plan = make_plan(_workload(share), Network(4, curves, packs=True))
    assert plan.groups[0].algorithm == algorithm


@pytest.mark.parametrize("ranks", [2, 4])
def test_stock_ddp_sends_every_byte(ranks):
    network = link_network(ranks, SLOW)
    packed, plain = (
        compare(workload, network, Hosts(), lanes=1)
        for workload in (_workload(AUTOCAST, EMBEDDING), _workload(None, None))
    )
    assert packed.rivals == plain.rivals
    assert packed.predictions[STOCK_DDP].step == plain.predictions[STOCK_DDP].step
    assert packed.auto.hook_bound <= packed.auto.step < packed.rivals.fp16_hook / 1.8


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
