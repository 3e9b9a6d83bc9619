"""The report and the timeline of real jobs."""

import dataclasses
import json
import logging
import re
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import optimizer as optimizers

import bucketline
from bucketline import _planning
from bucketline._hook.record.stragglers import Stragglers
from bucketline._hook.report.advice import compute_scale
from bucketline._hook.report.diagnosis import bottleneck
from bucketline._hook.tuning import drift
from hook.harness import Mlp, hooked, loss_of, on_network, sgd, train
from hook.made_up_clock import spend, use_made_up_clock
from planning.cases import line, linear, plan, workload
from ranks import run_ranks

PAUSE = 0.01


def slices(path):
    return [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]


def _slow_loader(folder):
    def loss(model, step):
        spend(0.08 * (dist.get_rank() == 2))
        return loss_of(model, step)

    use_made_up_clock()
    ddp = hooked(Mlp())
    state = bucketline.state_of(ddp)
    train(ddp, 3)
    text = str(state.report())
    assert "still profiling" in text and "single" not in text and "not known" not in text
    with mock.patch.object(logging.getLogger("bucketline"), "warning") as warning:
        train(ddp, 22, loss)
    assert warning.call_count == (dist.get_rank() == 0)
    report = state.report()
    assert (report.slow_ranks, report.step_ms_with) == ((2,), {})
    assert report.bottleneck.startswith(f"a straggler: rank 2 (on {socket.gethostname()}) spends ")
    assert "a step outside forward and backward" in report.bottleneck in str(report)

    if dist.get_rank() == 0:
        state.save_profile(folder / "profile.json")
    dist.barrier()
    with mock.patch.object(drift, "WINDOW", 5):
        reusing = hooked(Mlp(), plan=folder / "profile.json")
        train(reusing, 6, loss)
        assert bucketline.state_of(reusing).report().slow_ranks == (2,)
        train(reusing, 5)
        assert bucketline.state_of(reusing).report().slow_ranks == ()


def test_all_ranks_name_a_slow_loader(tmp_path):
    run_ranks(3, _slow_loader, tmp_path)


def _late_after_step_23(folder):
    """Returns when that step's wait began, in microseconds of the clock that all ranks have."""

    def loss(model, step):
        time.sleep(0.08 * ((dist.get_rank(), step) == (2, 24)))
        return loss_of(model, step)

    train(ddp := hooked(Mlp()), 25, loss)
    state = bucketline.state_of(ddp)
    state.save_timeline(folder / f"{dist.get_rank()}.json")
    return state._hook.recorder.steps[23].backward_end * 1e6


def test_the_ranks_timelines_fit_side_by_side(tmp_path):
    true_starts = run_ranks(3, _late_after_step_23, tmp_path)
    paths = [tmp_path / f"{rank}.json" for rank in range(3)]
    steps = [
        {each["cat"]: each for each in slices(path) if each["args"]["step"] == 23} for path in paths
    ]
    assert steps[2]["other"]["dur"] > 80_000
    for path, step, true_start in zip(paths, steps, true_starts, strict=True):
        error = json.loads(path.read_text())["otherData"]["clock_error_us"]
        after_rank_0 = step["wait"]["ts"] - steps[0]["wait"]["ts"]
        assert after_rank_0 == pytest.approx(true_start - true_starts[0], abs=error + 20_000)


class Layers(nn.Sequential):
    """Four layers of 256 KiB, each of which pauses in forward and in backward."""

    def __init__(self, pause=time.sleep):
        super().__init__(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
        self.pause = pause

    def forward(self, x, inside=None):
        for layer in self:
            x = layer(x)
            self.pause(PAUSE)
            x.register_hook(lambda _: self.pause(PAUSE))
        return x.sum() if inside is None else inside(x.sum())


def _loss(model, step):
    return model(torch.ones(256))


def _backward_inside_forward(folder):
    """As Lightning drives DDP under manual optimization."""
    ddp = hooked(Layers())
    ddp.require_backward_grad_sync = False
    optimizer = sgd(ddp)

    def optimize(loss):
        ddp.reducer.prepare_for_backward([])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(11):
        ddp(torch.ones(256), optimize)
        time.sleep(PAUSE)
    state = bucketline.state_of(ddp)
    state.save_timeline(folder / "timeline.json")
    state.save_profile(folder / "profile.json")

    compiled = torch.compile(optimizer.step, backend="eager")
    ddp(torch.ones(256), lambda loss: loss.backward())
    compiled()
    state.close()
    assert not optimizers._global_optimizer_post_hooks


def test_backward_inside_forward_is_told_apart(tmp_path):
    run_ranks(1, _backward_inside_forward, tmp_path)
    events = [each for each in slices(tmp_path / "timeline.json") if each["args"]["step"] == 9]
    ms = {each["cat"]: each["dur"] / 1e3 for each in events if each["cat"] != "all-reduce"}
    assert list(ms) == ["forward", "backward", "wait", "update", "other"]
    assert ms["forward"] > 40 and ms["backward"] > 30 and ms["other"] > 10
    workload = _planning.load_profile(tmp_path / "profile.json").workload
    assert workload.forward > 0.04 and workload.rest - workload.update > 0.01


def _with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp = hooked(Mlp())
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=0.1)
    with mock.patch.object(optimizer, "_sync_params", lambda: time.sleep(5 * PAUSE)):
        train(ddp, 12, optimizer=optimizer)
    return str(bucketline.state_of(ddp).report())


def test_zeros_broadcasts_are_reported():
    (text,) = run_ranks(1, _with_zero)
    assert float(re.search(r"ZeRO +([\d.]+) ms a step", text)[1]) >= 5e3 * PAUSE


def test_zero_is_the_bottleneck_where_it_takes_longer_than_the_wait():
    alone = Stragglers(0, ["host"])
    assert bottleneck(None, 1.0, 0.1, alone, 0, zero=0.4).startswith("ZeRO")
    assert bottleneck(None, 1.0, 0.5, alone, 0, zero=0.4).startswith("waiting")


class OwnOptimizer(torch.optim.SGD):
    pass


def _advice():
    def report(network, optimizer=torch.optim.SGD, **options):
        ddp = hooked(Layers(spend), **options)
        with on_network(network):
            train(ddp, 10, _loss, optimizer(ddp.parameters(), lr=0))
        return bucketline.state_of(ddp).report()

    use_made_up_clock()
    slow = linear(1e-5, 0.1 / 2**20)
    exact_first = report(slow)
    assert next(iter(exact_first.step_ms_with)) == "overlap_forward=True"
    assert "what if     overlap_forward=True: " in str(exact_first)
    in_one_piece = report(slow, OwnOptimizer).step_ms_with
    assert in_one_piece and not any("overlap" in each for each in in_one_piece)

    coarse = report(linear(1e-5, 0.04 / 2**20), ddp={"bucket_cap_mb": 25})
    assert next(iter(coarse.step_ms_with)) == "bucket_cap_mb=0.25"

    fast = dataclasses.replace(linear(1e-5, 1e-10), codec_curves={"int8": line(1e-5, 1e-6)})
    encoding = report(fast, compression="int8")
    assert list(encoding.step_ms_with) == ["compression=None"]
    assert "times as fast, exact gradients" in str(encoding)

    two = _planning.Network(2, {"tree": line(1e-5, 0.1 / 2**20), "ring": line(1e-5, 1e-10)})
    named = report(two, algorithm="tree")
    assert named.step_ms_with['algorithm="auto"'] < named.predicted_step_ms - 40


def test_the_advice_fits_the_job():
    run_ranks(1, _advice)


def test_the_advice_follows_compute_that_has_changed_since_the_profile():
    # Sending the first bucket takes 1 s, in which compute runs at half its speed.
    model, network = workload([1, 3], [100, 100], forward=1), linear(0, 0.01, compute=2)
    expected = _planning.predict(model, network, plan([0], [1]))
    assert (expected.busy, expected.step) == pytest.approx((4.5, 5.5))
    assert compute_scale(expected, 5.5, 1) == pytest.approx(1)
    assert compute_scale(expected, 3 + 4.5 * 0.8, 3) == pytest.approx(0.8)
