"""Where sending and compute take turns on the same cores."""

import dataclasses
import itertools

import pytest

from bucketline._planning import PLAN_NAMES, Curve, Network, make_plan, predict
from planning.cases import groups_of, linear, plan, random_case, step_of, workload

approx = pytest.approx
# Compute takes 2 + 10 + 1.
MODEL = workload(range(1, 11), [100] * 10, forward=2, rest=1)


def busy(network):
    return dataclasses.replace(network, spare_core=False)


def test_auto_overlaps_only_with_a_spare_core():
    network = linear(0.01, 0.005)
    overlapping, at_the_end = (make_plan(MODEL, each) for each in (network, busy(network)))
    assert len(overlapping.groups) > 1
    assert predict(MODEL, network, overlapping).exposed == approx(0.51)
    assert (at_the_end.name, groups_of(at_the_end)) == ("auto", [list(range(10))])
    assert predict(MODEL, busy(network), at_the_end).exposed == approx(5.01)


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("lanes", [1, 3])
def test_overlap_hides_nothing(lanes, staleness):
    network = busy(linear(0.01, 0.005, submit=0.02, transfers=1.2))
    each_alone = plan(
        *([index] for index in range(10)),
        lanes=[index % lanes for index in range(10)],
        staleness=staleness,
    )
    assert step_of(MODEL, network, each_alone) == approx(13 + 10 * (0.02 + 0.01 + 0.5))


def test_small_groups_gain_nothing_from_a_probe_that_stayed_in_the_caches():
    network = busy(Network(2, {"direct": Curve((10, 100, 1000), (0.01, 0.1, 4.0))}))
    assert groups_of(make_plan(MODEL, network)) == [list(range(10))]
    for name in ("auto", "wfbp"):
        assert predict(MODEL, network, make_plan(MODEL, network, name)).exposed == approx(4)


def test_slowdowns_that_measured_larger_still_count():
    two_at_once = plan([0], [1], lanes=[0, 1])
    network = busy(linear(0, 0.1, transfers=3))
    assert step_of(workload([0, 0], [10, 10]), network, two_at_once) == approx(3)


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize("dtypes", [("float32",), ("float32", "bfloat16")])
def test_auto_sends_at_the_end_whatever_was_measured(dtypes, compression):
    for seed, count in itertools.product(range(4), (3, 30, 200)):
        model, network = random_case(seed, count, dtypes=dtypes)
        network = busy(network)
        options = {"lanes": 2, "compression": compression}
        plans = {name: make_plan(model, network, name, **options) for name in PLAN_NAMES}
        assert plans["auto"].groups == plans["single"].groups, (seed, count)
        best = min(step_of(model, network, each) for each in plans.values())
        assert step_of(model, network, plans["auto"]) == approx(best, rel=1e-9), (seed, count)
