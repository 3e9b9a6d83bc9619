import itertools
import statistics

import pytest

from bucketline._planning import PLAN_NAMES, STOCK_DDP, Curve, Network, make_plan
from planning.cases import MIB, groups_of, line, linear, plan, random_case, step_of, workload

MIXED = ("float32", "bfloat16")


def every_cut(count):
    for cuts in itertools.product((False, True), repeat=count - 1):
        stops = [stop for stop, cut in enumerate(cuts, 1) if cut]
        yield [range(*span) for span in itertools.pairwise([0, *stops, count])]


def every_fixed_size(model):
    sums = [0, *itertools.accumulate(bucket.bytes for bucket in model.buckets)]
    caps = {high - low for low, high in itertools.combinations(sums, 2)}
    for dtype in MIXED:
        sums = [0, *itertools.accumulate(b.bytes for b in model.buckets if b.dtype == dtype)]
        caps |= {high - low for low, high in itertools.combinations(sums, 2)}
    found = set()
    for cap in caps:
        closed, filling = [], {}
        for index, bucket in enumerate(model.buckets):
            filling.setdefault(bucket.dtype, []).append(index)
            if sum(model.buckets[each].bytes for each in filling[bucket.dtype]) >= cap:
                closed.append(filling.pop(bucket.dtype))
        found.add(tuple(sorted(map(tuple, [*closed, *filling.values()]), key=max)))
    return found


def test_the_rule_of_mg_wfbp_is_not_optimal():
    model, network = workload([0, 0.9, 1.8], [20, 1, 1]), linear(startup=1, per_byte=0.1)
    merged, best = make_plan(model, network, "mg-wfbp"), make_plan(model, network)
    assert groups_of(merged) == [[0, 1, 2]]
    assert step_of(model, network, merged) == pytest.approx(5.0)
    assert groups_of(best) == [[0], [1, 2]]
    assert step_of(model, network, best) == pytest.approx(4.2)


def test_mg_wfbp_counts_from_when_the_link_is_free():
    # The first group runs from 0 to 11, so the second cannot have started up before 12.
    model = workload([0, 2, 11.9, 13], [10, 1, 1, 1])
    assert groups_of(make_plan(model, linear(1, 1), "mg-wfbp")) == [[0], [1, 2], [3]]


def test_asc_wfbp_overtakes_merges_and_waits():
    # 1 comes while 0 runs. 2 comes while both run, so its lane is busy and 3 joins it. 4 is alone.
    model = workload([0, 1, 2, 3, 100], [10, 10, 1, 1, 1])
    made = make_plan(model, linear(1, 1), "asc-wfbp", lanes=4)
    assert groups_of(made) == [[0], [1], [2, 3], [4]]
    assert [group.lane for group in made.groups] == [0, 1, 0, 0]


def test_wfbp_and_single_keep_dtypes_apart():
    model = workload([1, 2, 3, 4], [8] * 4, ["float16", "float32", "float32", "float16"])
    assert groups_of(make_plan(model, linear(1, 1), "wfbp")) == [[0], [1], [2], [3]]
    assert groups_of(make_plan(model, linear(1, 1), "single")) == [[1, 2], [0, 3]]


def test_stock_ddp_has_a_small_first_bucket():
    sizes = [MIB // 2, MIB // 2, 20 * MIB, 4 * MIB, 2 * MIB, 30 * MIB, 4]
    made = make_plan(workload(range(7), sizes), linear(1, 1), STOCK_DDP)
    assert groups_of(made) == [[0, 1], [2, 3, 4], [5], [6]]


@pytest.mark.parametrize("takes_from_compute", [False, True])
def test_auto_on_one_lane_equals_brute_force(takes_from_compute):
    for seed in range(40):
        count = 1 + seed % 8
        model, network = random_case(seed, count, takes_from_compute=takes_from_compute)
        best = min(step_of(model, network, plan(*groups)) for groups in every_cut(count))
        step = step_of(model, network, make_plan(model, network))
        assert step == pytest.approx(best, rel=0.002 if takes_from_compute else 1e-9), seed


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("takes_from_compute", [False, True])
@pytest.mark.parametrize("dtypes", [MIXED[:1], MIXED])
def test_auto_beats_every_rule_and_is_near_every_fixed_size(dtypes, takes_from_compute, staleness):
    for seed in range(6):
        model, network = random_case(seed, 14, dtypes=dtypes, takes_from_compute=takes_from_compute)
        options = {"lanes": 1 + seed % 3, "staleness": staleness}
        auto, *rivals = (make_plan(model, network, name, **options) for name in PLAN_NAMES)
        assert all(each.lanes <= options["lanes"] for each in (auto, *rivals))
        sized = [plan(*groups, staleness=staleness) for groups in every_fixed_size(model)]
        for others, allowed in ((rivals, 1 + 1e-9), (sized, 1.02)):
            best = min(step_of(model, network, each) for each in others)
            assert step_of(model, network, auto) <= best * allowed, seed


def test_auto_on_two_lanes_is_near_brute_force():
    ratios = []
    for seed in range(12):
        model, network = random_case(seed, 6)
        best = min(
            step_of(model, network, plan(*groups, lanes=[0, *lanes]))
            for groups in every_cut(6)
            for lanes in itertools.product((0, 1), repeat=len(groups) - 1)
        )
        ratios.append(step_of(model, network, make_plan(model, network, lanes=2)) / best)
    assert max(ratios) < 1.04 and statistics.median(ratios) < 1.001


def test_auto_is_exact_for_many_buckets():
    model, _ = random_case(0, 700)
    startup, per_byte = 1e-3, 0.12 / model.bytes
    sums = [0, *itertools.accumulate(bucket.bytes for bucket in model.buckets)]
    ends = [0.0]
    for j, bucket in enumerate(model.buckets, 1):
        starts = (max(end, bucket.ready) - per_byte * sums[i] for i, end in enumerate(ends))
        ends.append(min(starts) + startup + per_byte * sums[j])
    network = linear(startup, per_byte)
    step = step_of(model, network, make_plan(model, network))
    assert step == pytest.approx(model.forward + ends[-1] + model.rest, rel=1e-9)


def test_auto_takes_a_second_lane_only_where_it_helps():
    model = workload([index / 10 for index in range(10)], [10] * 10)
    hides_startups = make_plan(model, linear(0.05, 0.01), lanes=2)
    assert hides_startups.lanes == 2
    assert make_plan(model, linear(0.05, 0.01, startups=2.5, transfers=2.5), lanes=2).lanes == 1
    assert make_plan(model, linear(1e-4, 0.01, submit=1e-4), lanes=2).lanes == 1


def test_auto_does_not_overlap_where_sending_halves_compute():
    model = workload(range(10), [10] * 10)
    assert len(make_plan(model, linear(0.01, 0.05)).groups) > 1
    shared_cores = linear(0.01, 0.05, compute=2, collectives=2)
    assert groups_of(make_plan(model, shared_cores)) == [list(range(10))]


def test_auto_prefers_few_groups_when_they_are_as_fast():
    made = make_plan(workload(range(50), [4] * 50), linear(0.01, 1e-4))
    assert groups_of(made) == [list(range(49)), [49]]


def test_auto_loses_little_on_a_link_that_turns_out_slower():
    model = workload(range(1, 101), [100] * 100)
    measured, slower = linear(0.01, 0.005, submit=0.001), linear(0.012, 0.006, submit=0.001)
    best = step_of(model, slower, make_plan(model, slower))
    assert step_of(model, slower, make_plan(model, measured)) < best * 1.005


def test_an_algorithm_that_was_asked_for_compresses_before_the_hosts_are_known():
    made = make_plan(
        workload([0], [4]), Network(3), algorithms=["hierarchical"], compression="int8"
    )
    assert made.groups[0].algorithm == "hierarchical"


def test_each_group_gets_its_fastest_allowed_algorithm():
    model = workload([0, 1], [10, 10_000])
    network = Network(4, {"direct": line(1, 0.002), "ring": line(3, 0.001)})

    def algorithms(**options):
        return [group.algorithm for group in make_plan(model, network, "wfbp", **options).groups]

    assert algorithms() == ["direct", "ring"]
    assert algorithms(algorithms=["direct", "tree"]) == ["direct", "direct"]
    assert algorithms(compression="int8") == ["direct", "direct"]
    with pytest.raises(ValueError, match="no cost was measured for tree"):
        algorithms(algorithms=["tree"])


def test_an_algorithm_is_not_trusted_beyond_its_measurements():
    network = Network(4, {"tree": Curve((10, 100), (1, 1.01)), "ring": line(2, 0.001)})
    made = make_plan(workload([0, 1], [100, 101]), network, "wfbp")
    assert [group.algorithm for group in made.groups] == ["tree", "ring"]


@pytest.mark.parametrize("name", PLAN_NAMES)
def test_plans_without_measurements_or_bytes(name):
    model = workload([0, 0, 0], [0, 0, 0])
    made = make_plan(model, Network(1), name, lanes=2, algorithms=["direct"])
    made.check_covers(model.buckets)
    assert {group.algorithm for group in made.groups} == {"direct"}


def test_planning_is_repeatable():
    model, network = random_case(3, 90, dtypes=MIXED, takes_from_compute=True)
    assert make_plan(model, network, lanes=2) == make_plan(model, network, lanes=2)


@pytest.mark.parametrize(
    "options", [{"name": "best"}, {"lanes": 0}, {"compression": "zip"}, {"staleness": 2}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        make_plan(workload([0], [4]), linear(1, 1), **options)
