import dataclasses
import random

import pytest

from bucketline._planning import PLAN_NAMES, Network, make_plan, predict
from bucketline._planning.formats.trace_file import Layer, load_trace, workload_of
from bucketline._planning.model.links import Link, link_network
from manual import ROOT
from planning.cases import MIB, groups_of, line, needed_at, random_case, step_of

RESNET = load_trace(ROOT / "bench" / "traces" / "resnet.csv")
# Like VGG: one layer near the end has most of the bytes.
TOP_HEAVY = workload_of(
    [*(Layer(f"c{n}", 0.02, 0.04, MIB) for n in range(10)), Layer("fc", 0.01, 0.01, 90 * MIB)], "m"
)


def link_for(model, ratio):
    """The wire takes `ratio` times as long as compute."""
    return link_network(4, Link(1.5 * model.bytes / (ratio * model.compute), 25e-6))


def many_layers(count):
    draw = random.Random(count)
    sizes = (4 * int(draw.lognormvariate(9, 1)) for _ in range(count))
    return workload_of([Layer("layer", 0.5 / count, 1 / count, size) for size in sizes], "m")


@pytest.mark.parametrize(
    "model", [RESNET, TOP_HEAVY, many_layers(600)], ids=["resnet", "vgg", "600"]
)
@pytest.mark.parametrize("ratio", [1, 2])
def test_auto_comes_close_to_the_forward_bound_also_on_a_slower_link(model, ratio):
    made = make_plan(model, link_for(model, ratio), lanes=2, overlap_forward=True)
    assert made.defers and made.lanes == 1
    allowed = 1.08 if len(model.buckets) > 500 else 1.04  # each tensor has its bookkeeping
    for actual in (ratio, ratio * 1.04):
        result = predict(model, link_for(model, actual), made)
        assert result.forward_bound <= result.step <= allowed * result.forward_bound
        assert result.step < 0.9 * result.hook_bound


def test_a_huge_bucket_is_split_only_where_that_is_allowed():
    network = link_for(TOP_HEAVY, 0.9)
    split, whole = (
        make_plan(TOP_HEAVY, network, overlap_forward=True, splits_groups=splits)
        for splits in (True, False)
    )
    assert 0 < split.groups[0].deferred < 1
    assert {group.deferred for group in whole.groups} <= {0, 1}
    assert step_of(TOP_HEAVY, network, split) < step_of(TOP_HEAVY, network, whole)


@pytest.mark.parametrize("name", PLAN_NAMES[1:])
def test_the_papers_plans_keep_their_groups(name):
    network = link_for(RESNET, 1)
    plain, deferring = (
        make_plan(RESNET, network, name, lanes=2, overlap_forward=on) for on in (False, True)
    )
    assert groups_of(deferring) == groups_of(plain)
    assert deferring.defers == (name != "single")  # its one group is needed at once


def test_deferring_gains_or_is_left_alone_and_follows_the_order_of_need():
    deferred = 0
    for seed in range(24):
        draw = random.Random(seed)
        kinds = ("float32", "bfloat16")[: 1 + seed % 2]
        model, network = random_case(seed, 14, dtypes=kinds, takes_from_compute=seed % 3 == 0)
        needs = [0.05 * (1 - index / 14) for index in range(14)]
        needs[draw.randrange(14)], needs[draw.randrange(14)] = None, 0.0
        model, options = needed_at(model, needs), {"compression": draw.choice([None, None, "fp16"])}
        plain = make_plan(model, network, **options)
        made = make_plan(model, network, overlap_forward=True, **options)
        made.check_covers(model.buckets)
        if not made.defers:
            assert made == plain
            continue
        deferred += 1
        assert step_of(model, network, made) < 0.98 * step_of(model, network, plain)
        late = sorted((group for group in made.groups if group.deferred), key=lambda g: g.turn)
        first_uses = [min(needs[index] for index in group.buckets) for group in late]
        assert first_uses == sorted(first_uses)
        assert all(needs[index] is not None for group in late for index in group.buckets)
    assert deferred >= 6


@pytest.mark.parametrize(
    ("model", "network", "options"),
    [
        (RESNET, link_for(RESNET, 0.1), {}),
        (RESNET, dataclasses.replace(link_for(RESNET, 1), spare_core=False), {}),
        (RESNET, link_for(RESNET, 1), {"algorithms": ["tree"]}),
        (RESNET, Network(4, {"chain": line(0, 1e-8)}), {}),
        (RESNET, Network(4), {}),
        (needed_at(RESNET, [None] * len(RESNET.buckets)), link_for(RESNET, 1), {}),
    ],
    ids=["fast link", "busy cores", "no halves", "none measured", "no curves", "uses unknown"],
)
def test_nothing_is_deferred(model, network, options):
    made = make_plan(model, network, overlap_forward=True, **options)
    assert made == make_plan(model, network, **options)


def test_staleness_is_refused():
    with pytest.raises(ValueError, match="does not go with staleness"):
        make_plan(RESNET, link_for(RESNET, 1), overlap_forward=True, staleness=1)
