"""The hook decides by itself what to defer, and tells the user how that went."""

import dataclasses
import json
import re

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bucketline._hook.record.clock import clock_for
from bucketline._hook.record.recorder import CallRecord, LateUpdate, Recorder
from bucketline._hook.report.overlap import overlap_rows
from bucketline._planning import Group, Plan
from bucketline._planning.model.links import Link, link_network
from hook.deferring import deferring, pending, sgd, usual_loop
from hook.harness import Mlp, hooked, loss_of, on_network, seeded
from hook.made_up_clock import spend, use_made_up_clock
from ranks import run_ranks


class _Slow(nn.Sequential):
    def __init__(self, inputs=8):
        super().__init__(nn.Linear(inputs, 64), *(nn.Linear(64, 64) for _ in range(4)))

    def forward(self, x):
        for layer in self:
            x = layer(x)
            spend(0.004)
        return x


def _report(ddp):
    return str(bucketline.state_of(ddp).report())


def _on_a_link(gbit, model=None, *, has_spare_core=True):
    """The hook profiles the model for real, and is told of this link."""
    network = dataclasses.replace(link_network(2, Link.of(gbit, 25), 1), spare_core=has_spare_core)
    with on_network(network):
        ddp = hooked(model or seeded(_Slow), overlap_forward=True)
        usual_loop(ddp)
    return ddp


def _planning(folder):
    for ddp in (_on_a_link(1000), _on_a_link(0.01, has_spare_core=False)):
        assert not pending(ddp)
        assert "nothing is deferred" in _report(ddp)

    kept = (model := seeded(_Slow)).state_dict()
    assert "off, because every parameter has an alias" in _report(_on_a_link(0.01, model))
    assert torch.equal(kept["0.weight"], model[0].weight)

    ddp = _on_a_link(0.01)
    assert pending(ddp)
    assert re.search(r"overlap +\d+ groups? deferred", _report(ddp))
    assert "waited for" not in _report(ddp)
    profile, timeline = (folder / f"{kind} {dist.get_rank()}.json" for kind in ("plan", "timeline"))
    bucketline.state_of(ddp).save_profile(profile)
    bucketline.state_of(ddp).save_timeline(timeline)
    names = {each["name"] for each in json.loads(timeline.read_text())["traceEvents"]}
    assert {"reduce-scatter", "all-gather", "update"} <= names

    dist.barrier()
    again = hooked(seeded(_Slow), overlap_forward=True, plan=folder / "plan 0.json")
    usual_loop(again)
    assert pending(again)

    usual_loop(plain := deferring(seeded(Mlp), shares=(0,)))
    assert "off, because the saved plan defers nothing" in _report(plain)


def _planning_two_modules():
    """Only the one that the forward pass needs first defers, since they share the link."""
    with on_network(link_network(2, Link.of(0.01, 25), 1)):
        both = nn.Sequential(
            hooked(seeded(_Slow), overlap_forward=True),
            hooked(seeded(lambda: _Slow(64)), overlap_forward=True),
        )
        usual_loop(both)
    assert [bool(pending(each)) for each in both] == [True, False]
    assert "the link is kept free" in _report(both[1])


def _forcing_waits():
    ddp = deferring(seeded(Mlp), shares=(1,))
    optimizer = sgd(ddp.parameters())
    for step in range(24):
        loss_of(ddp, step).backward()
        if dist.get_rank() == 1:
            torch.stack([each.grad.max() for each in ddp.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        if step == 10:
            assert bool(pending(ddp)) == (dist.get_rank() == 0)
            assert (f"reading a gradient, at {__file__}:" in _report(ddp)) == (dist.get_rank() == 1)
    # One rank's waits hold up all of them, so all stop paying for the halves.
    assert not pending(ddp)
    assert "off, because the training loop needs the gradients" in _report(ddp)


def _memory():
    """The late values lie in DDP's buckets, and nowhere else."""
    ddp = deferring(seeded(Mlp), shares=(1,), ddp={"gradient_as_bucket_view": True})
    optimizer = sgd(ddp.parameters())
    for step in range(4):
        optimizer.zero_grad()
        loss_of(ddp, step).backward()
    groups = bucketline.state_of(ddp)._hook._delivery._step.groups
    assert groups
    assert all(group.is_pending for group in groups)
    for group in groups:
        for parameter, received in zip(group.parameters, group.received, strict=True):
            assert received.data_ptr() == parameter.grad.data_ptr()


def _all(folder):
    use_made_up_clock()
    _planning(folder)
    _planning_two_modules()
    _forcing_waits()
    _memory()


def test_planning_reports_and_memory(tmp_path):
    run_ranks(2, _all, tmp_path)


def test_the_report_says_how_much_was_hidden():
    group = Group((0,), 0, "ring", deferred=1.0)
    plan, recorder = Plan("auto", (group,)), Recorder(clock_for(torch.device("cpu")))
    for number in range(3):
        step = recorder.begin_step(number, is_timed=True)
        step.plan, step.end = plan, float(number)
        step.calls.append(CallRecord(group, 8, (number, number + 0.005), "all_gather"))
        step.deferral.late_updates.append(LateUpdate(0.0, 0.001, 0.002))
        recorder.steps.append(step)
    summary = "1 group deferred, which hides 4.00 of 5.00 ms of all-gathers"
    assert overlap_rows(recorder, plan, None) == [("overlap", summary)]
