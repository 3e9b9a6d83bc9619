"""Profiling, planning, reports and timelines. Layers sleep, which gives times a lower bound."""

import functools
import json
import logging
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline import _planning
from bucketline._hook.record.clock import Clock
from bucketline._hook.tuning import drift, profiler
from bucketline._planning.model.links import Link, link_network
from hook.harness import (
    Mlp,
    assert_close,
    assert_identical,
    batch,
    hooked,
    like_stock,
    loss_of,
    on_network,
    seeded,
    train,
    watching_all_reduces,
)
from hook.made_up_clock import spend, use_made_up_clock
from hook.models import Interleaved
from ranks import run_ranks

FAST_NETWORK = link_network(2, Link.of(100, 10), 1)


class Sleepy(Mlp):
    """Forward sleeps for `pause`, and backward for as long after each of two layers."""

    pause, sleep = 0.005, staticmethod(time.sleep)

    def forward(self, x):
        self.sleep(self.pause)
        for layer in (self.first, self.middle):
            x = layer(x).tanh()
            if x.requires_grad:
                x.register_hook(lambda _: self.sleep(self.pause))
        return self.last(x)


def report_of(ddp):
    return bucketline.state_of(ddp).report()


def _every_plan():
    for plan in _planning.PLAN_NAMES:
        ddp = hooked(seeded(Sleepy), ddp={"static_graph": True}, plan=plan)
        expected = train(torch.nn.parallel.DistributedDataParallel(seeded(Mlp)), 11)
        assert_close(train(ddp, 11), expected)
        report = report_of(ddp)
        assert (report.plan, report.predicted_step_ms is not None) == (plan, True)
        with watching_all_reduces(ddp) as calls:
            train(ddp, 1)
        assert [(call["tensors"], call["lane"], call["algorithm"]) for call in calls] == [
            (len(group.parameters), group.lane, group.algorithm) for group in report.groups
        ]
        reports = [None] * dist.get_world_size()
        dist.all_gather_object(reports, (report.groups, report.predicted_step_ms))
        assert len(set(reports)) == 1


def test_each_plan_is_in_force_on_all_ranks_by_step_12_and_exact_throughout():
    run_ranks(3, _every_plan)


def _profile(folder):
    ddp = hooked(Sleepy())
    now, Clock.now = Clock.now, lambda _: time.monotonic() - 1000
    for step in range(14):
        with ddp.no_sync():
            loss_of(ddp, step).backward()
        train(ddp, 1)
        if step == 3:
            with torch.no_grad():
                ddp(batch(0))
            Clock.now = now  # so the evaluation seems to have taken 1000 s
    state = bucketline.state_of(ddp)
    if dist.get_rank() == 0:
        state.save_profile(folder / "profile.json")
        state.save_timeline(folder / "timeline.json")
    return state.report()


def test_the_profile_report_and_timeline_show_the_step(tmp_path):
    report = run_ranks(2, _profile, tmp_path)[0]
    profile = _planning.load_profile(tmp_path / "profile.json")
    workload = profile.workload
    # The pause for evaluation is no part of the step.
    assert workload.accumulation > 0.013 and 0 < workload.update < workload.rest < 100
    assert workload.compute > 0.03
    assert [bucket.name.split(".")[0] for bucket in workload.buckets[::2]] == [
        "last",
        "middle",
        "first",
    ]
    assert workload.buckets[-1].ready - workload.buckets[0].ready > 0.005
    assert profile.network.curves and profile.measured_step > 0.03

    assert report.steps == 14
    assert report.measured_step_ms > 30 + report.exposed_ms / 2 and report.predicted_step_ms > 30
    assert (
        report.bytes_per_step == workload.bytes == sum(each.nbytes for each in Mlp().parameters())
    )
    assert report.collectives_per_step == len(report.groups) == len(profile.plan.groups)
    assert report.bottleneck in str(report) and f"{report.measured_step_ms:.2f}" in str(report)

    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    last = [event for event in events if event["ph"] == "X" and event["args"]["step"] == 13]
    by_kind = {event["cat"]: event for event in last}
    assert by_kind.keys() == {"forward", "backward", "other", "wait", "all-reduce"}
    passes = [event for event in last if event["cat"] in ("forward", "backward")]
    assert [event["cat"] for event in passes] == ["forward", "backward"] * 2
    assert passes[1]["dur"] > 10000
    assert by_kind["forward"]["dur"] > 5000 and by_kind["backward"]["dur"] > 10000
    sent = [event for event in last if event["cat"] == "all-reduce"]
    assert sum(event["args"]["bytes"] for event in sent) == workload.bytes
    end = by_kind["wait"]["ts"] + by_kind["wait"]["dur"]
    assert all(
        by_kind["backward"]["ts"] < each["ts"] <= each["ts"] + each["dur"] <= end for each in sent
    )


def _on_one_core(path, is_busy, transport):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    ddp = hooked(Sleepy(400), transport=transport)
    ddp.module.pause = 0.02
    # Sleep that counts as processor time makes a busy pass whatever else the machine runs.
    with mock.patch("time.thread_time", time.monotonic if is_busy else lambda: 0.0):
        train(ddp, 12)
    if dist.get_rank() == 0:
        bucketline.state_of(ddp).save_profile(path)


@pytest.mark.parametrize(
    ("is_busy", "transport", "overlaps"),
    [(True, "auto", False), (False, "auto", True), (True, "tcp", True)],
)
def test_auto_does_not_overlap_where_sending_needs_the_cores_that_compute(
    is_busy, transport, overlaps, tmp_path
):
    run_ranks(2, _on_one_core, tmp_path / "profile.json", is_busy, transport)
    profile = _planning.load_profile(tmp_path / "profile.json")
    assert profile.plan.name == "auto"
    assert profile.network.spare_core == overlaps
    if not overlaps:
        slowdowns = profile.network.interference
        assert (len(profile.plan.groups), slowdowns.compute, slowdowns.collectives) == (1, 1, 1)


def _late_rank():
    ddp = hooked(Sleepy(), plan="single")
    with on_network(FAST_NETWORK):
        train(ddp, 8)
    ddp.module.pause = 0.05 * dist.get_rank()
    train(ddp, 8)
    return report_of(ddp).bottleneck


def test_the_report_does_not_call_a_long_wait_compute():
    assert run_ranks(2, _late_rank)[0].startswith("waiting: it takes")


def _long_run(path):
    ddp = hooked(Mlp(), plan="single", staleness=1)
    train(ddp, 130)
    bucketline.state_of(ddp).save_timeline(path / f"{dist.get_rank()}.json")


def test_the_timeline_keeps_the_last_100_steps(tmp_path):
    run_ranks(2, _long_run, tmp_path)
    events = json.loads((tmp_path / "1.json").read_text())["traceEvents"]
    steps = [event["args"]["step"] for event in events if event.get("cat") == "backward"]
    assert steps == list(range(30, 130))


def _reuse(path):
    ddp = hooked(Mlp(), plan="wfbp", algorithm="tree")
    train(ddp, 12)
    if dist.get_rank() == 0:
        bucketline.state_of(ddp).save_profile(path)
    dist.barrier()
    with mock.patch.object(profiler, "Probe", side_effect=AssertionError("probed")):
        for way in ("wrap", "bare"):
            calls = like_stock(run=functools.partial(train, steps=14), way=way, plan=path)
            assert [call["algorithm"] for call in calls] == ["tree"] * (1 + 13 * 6)
        assert len(like_stock(plan=str(path), ddp={"bucket_cap_mb": 25})) == 6
        assert {call["algorithm"] for call in like_stock(plan=path, deterministic=True)} == {
            "direct"
        }
        other_buckets = hooked(Mlp(), plan=path, ddp={"bucket_cap_mb": 25})
        train(other_buckets, 13)
        with pytest.raises(RuntimeError, match="reuses a saved plan measures no profile"):
            bucketline.state_of(other_buckets).save_profile(path)
        again = hooked(Mlp(), plan=path)
        train(again, 2)
        assert report_of(again).predicted_step_ms == report_of(ddp).predicted_step_ms
    for way in ("wrap", "bare"):
        with pytest.raises(ValueError, match=r"another model: Mlp .* not Interleaved"):
            train(hooked(Interleaved(), way, plan=path), 1)


def test_a_saved_plan_is_reused_without_profiling_and_only_for_its_model(tmp_path):
    run_ranks(2, _reuse, tmp_path / "profile.json")


def _deterministic():
    def run(**options):
        return train(hooked(seeded(functools.partial(Mlp, 200)), **options), 12)

    for codec in (None, "int8"):
        expected = run(plan="single", deterministic=True, compression=codec)
        for options in ({"plan": "wfbp"}, {"plan": "auto"}, {"ddp": {"bucket_cap_mb": 25}}):
            assert_identical(run(deterministic=True, compression=codec, **options), expected)
    with pytest.raises(AssertionError):
        assert_identical(run(plan="single", algorithm="ring"), run(plan="wfbp", algorithm="ring"))

    ddp = hooked(Mlp())
    torch.use_deterministic_algorithms(True)
    with watching_all_reduces(ddp) as calls:
        train(ddp, 12)
    assert {call["algorithm"] for call in calls} == {"direct"}


def test_deterministic_gives_the_same_bits_whatever_the_plan():
    run_ranks(3, _deterministic)


def _drifting():
    use_made_up_clock()
    ddp = hooked(Sleepy())
    ddp.module.pause, ddp.module.sleep = 0.03, spend
    with mock.patch.object(drift, "WINDOW", 3), on_network(FAST_NETWORK):
        train(ddp, 15)
        slow = report_of(ddp).predicted_step_ms
        ddp.module.pause = 0.0
        with mock.patch.object(logging.getLogger("bucketline"), "info") as log:
            train(ddp, 30)
    assert "profiling again" in log.call_args_list[0].args[0]
    assert slow > 90
    assert report_of(ddp).predicted_step_ms < slow - 45


def test_the_hook_plans_again_when_steps_change_for_good():
    run_ranks(2, _drifting)
