"""The tuner's course from step to step, with made-up timings."""

import dataclasses
import itertools
from unittest import mock

import bucketline
from bucketline._hook.tuning.tuner import Tuner
from bucketline._planning import Bucket, Curve, Interference, Network, Parameter, Workload

MIB = 1 << 20
UNTIMED = Workload("Net", tuple(Bucket((Parameter(f"w{i}", MIB),), "float32") for i in range(16)))


@dataclasses.dataclass
class MadeUpProfiler:
    """Backward takes 160 ms, and the gradients need 80 ms on the link."""

    shares_cores: bool = False
    typical_step: float = 0.2
    profiles: int = 0
    lanes, hosts, device_kind = 2, None, "cpu"

    def describe(self, layout):
        return UNTIMED

    def may_lack_a_core(self, staleness):
        return self.shares_cores

    def algorithms_for_gradients(self, workload):
        return ["ring", "direct"]

    def measure(self, layout):
        yield from [None] * 6
        self.profiles += 1
        buckets = tuple(
            dataclasses.replace(bucket, ready=0.01 * number)
            for number, bucket in enumerate(UNTIMED.buckets, 1)
        )
        self.workload = Workload("Net", buckets, forward=0.03, rest=0.005)
        curves = {
            name: Curve.through([(1024, start_up), (16 * MIB, 0.08 + start_up)])
            for name, start_up in (("ring", 3e-4), ("direct", 1e-4))
        }
        self.network = Network(4, curves, {}, Interference(2, 2), spare_core=not self.shares_cores)

    def typical_steps(self, window):
        for count in itertools.count():
            yield self.typical_step if count > 1 and count % window == 1 else None


def started(profiler, **options):
    def broadcast(text, most_bytes):
        assert len(text) <= most_bytes
        return lambda: text

    control = mock.Mock(broadcast=broadcast)
    control.context = mock.Mock(rank=0, world_size=4, hosts=(0, 1, 2, 3))
    tuner = Tuner(profiler, control, bucketline.HookState(**options)._settings)
    tuner.restart((), 0)
    return tuner


def run(tuner, steps, staleness=0):
    """The plan of each step."""
    plans = []
    for _ in range(steps):
        plans.append(tuner.plan)
        tuner.end_step(staleness, may_defer=False)
    return plans


def test_it_profiles_in_stock_ddps_groups_with_the_algorithms_in_turn_and_then_settles():
    tuner = started(profiler := MadeUpProfiler())
    plans = run(tuner, 6)
    assert [plan.groups[0].algorithm for plan in plans] == ["ring", "direct"] * 3
    assert {tuple(len(group.buckets) for group in plan.groups) for plan in plans} == {(1, 15)}
    assert tuner.profile is None and not tuner.has_settled
    _, *plans = run(tuner, 200)
    assert all(plan is tuner.profile.plan for plan in plans) and profiler.profiles == 1
    assert tuner.plan.name == "auto" and len(tuner.plan.groups) > 2
    assert {group.algorithm for group in tuner.plan.groups} == {"direct"}


def test_without_a_spare_core_it_sends_at_the_end():
    tuner = started(MadeUpProfiler(shares_cores=True))
    assert {len(plan.groups) for plan in run(tuner, 9)} == {1}
    assert tuner.plan.name == "auto"


def test_a_plan_of_one_group_for_each_bucket_fits_in_its_message():
    tuner = started(MadeUpProfiler(), plan="wfbp")
    assert {len(plan.groups) for plan in run(tuner, 9)} == {16} and tuner.has_settled


def test_slower_steps_are_profiled_again_and_the_old_profile_serves_meanwhile():
    tuner = started(profiler := MadeUpProfiler())
    run(tuner, 7 + 11)
    first, profiler.typical_step = tuner.profile, 0.4
    run(tuner, 29)
    assert tuner.has_settled
    run(tuner, 1)
    assert tuner.is_profiling and tuner.profile is first
    run(tuner, 7)
    assert tuner.has_settled and tuner.profile is not first and profiler.profiles == 2


def test_it_plans_again_when_staleness_begins():
    tuner = started(profiler := MadeUpProfiler(), staleness=1)
    run(tuner, 12)
    assert [plan.staleness for plan in run(tuner, 4, staleness=1)] == [0, 0, 1, 1]
    assert profiler.profiles == 1
