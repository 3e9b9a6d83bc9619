"""Saving through torch.distributed.checkpoint, and when the job is breaking up."""

import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import bucketline
from bucketline._hook import hook
from hook.harness import Mlp, assert_identical, assert_same_on_all_ranks, hooked, seeded, train
from ordering import signal_during_a_wait, warn_of_waits_after
from ranks import run_ranks

STALE = {"staleness": 1, "warmup_steps": 2}
INT8 = {"compression": "int8"}


def _job(way="wrap", **options):
    ddp = hooked(seeded(Mlp), way, deterministic=True, **options)
    return ddp, {"model": ddp, "hook": bucketline.state_of(ddp)}


def _train(ddp, steps):
    return train(ddp, steps, optimizer=torch.optim.SGD(ddp.parameters(), 0.1))


def _through_dcp(folder):
    cases = [({}, 4), (STALE, 1), (STALE, 4), (INT8, 4), (STALE | INT8, 4)]
    for number, (options, at) in enumerate(cases):
        ddp, things = _job(**options)
        _train(ddp, at)
        dcp.save(things, checkpoint_id=folder / str(number))
        expected = _train(ddp, range(at, 8))
        for way in ("wrap", "bare"):
            ddp, things = _job(way, **options)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*(hook|rounding|pending)")
                dcp.load(things, checkpoint_id=folder / str(number))
            assert_identical(_train(ddp, range(at, 8)), expected)

    with pytest.warns(UserWarning, match="has not loaded a pending gradient"):
        dcp.load(_job()[1], checkpoint_id=folder / "4")
    # As version 1 was stored.
    old = {key: each for key, each in things["hook"].state_dict().items() if key != "whole"}
    dcp.save({"hook": old | {"version": 1}}, checkpoint_id=folder / "old")
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    fresh = _job(**STALE)[1]["hook"]
    with pytest.warns(UserWarning, match="by an older Bucketline"):
        dcp.load({"hook": fresh}, checkpoint_id=folder / "old", planner=partial)
    assert fresh.report().steps == 8
    # Version 2 needs no partial load.
    old = torch.load(Path(__file__).parents[1] / "samples" / "hook_state_v2.pt")
    dcp.save({"hook": old}, checkpoint_id=folder / "second")
    if dist.get_rank() == 0:  # the sample is this rank's
        fresh = bucketline.HookState(**STALE, **INT8)
        dcp.load({"hook": fresh}, checkpoint_id=folder / "second", no_dist=True)
        assert_identical(fresh.state_dict()["pending"], old["pending"])
    dist.barrier()


def test_torch_distributed_checkpoint_resumes_with_the_same_bits(tmp_path):
    run_ranks(2, _through_dcp, tmp_path)


def _saved_with_warnings(state):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return state.state_dict(), " ".join(str(each.message) for each in caught)


def _in_a_signal_handler(options):
    """Rank 0 gets the signal while it waits in step 4, which rank 1 never begins."""
    ddp, things = _job(**options)
    _train(ddp, 4)
    before, results = things["hook"].state_dict(), []
    dist.barrier()

    def save_and_leave(*_):
        results.extend(_saved_with_warnings(things["hook"]))
        raise SystemExit

    if dist.get_rank() == 0:
        signal.signal(signal.SIGTERM, save_and_leave)
        with pytest.raises(SystemExit), signal_during_a_wait(signal.SIGTERM):
            _train(ddp, range(4, 5))
        saved, complaints = results
        assert saved["steps"] == 4 and not saved["residuals"]
        assert ("lacks the rounding errors" in complaints) == ("compression" in options)
        assert_identical(saved["pending"], before["pending"])
    dist.barrier()


def _in_signal_handlers():
    warn_of_waits_after(0.2)
    for options in ({}, INT8):
        _in_a_signal_handler(options)


def test_a_signal_handler_gets_the_last_finished_step():
    run_ranks(2, _in_signal_handlers)


def _midway_with_staleness():
    ddp, things = _job(plan="wfbp", **STALE)
    _train(ddp, 4)
    before, midway = things["hook"].state_dict(), []
    ddp.module.first.weight.register_hook(
        lambda _: midway.append(_saved_with_warnings(things["hook"]))
    )
    _train(ddp, range(4, 5))
    ((saved, complaints),) = midway
    assert (saved["steps"], complaints) == (4, "")
    assert_identical(saved["pending"], before["pending"])


def test_in_the_middle_of_a_stale_step_the_pending_gradient_is_the_last_steps():
    run_ranks(2, _midway_with_staleness)


def _a_stalled_rank():
    ddp, things = _job(**STALE)
    _train(ddp, 4)
    if dist.get_rank() == 0:
        _train(ddp, range(4, 5))
        with mock.patch.object(hook, "_SECONDS_FOR_SAVING", 0.2):
            saved, complaints = _saved_with_warnings(things["hook"])
        assert "lacks the last step's gradient" in complaints and not saved["pending"]
    dist.barrier()
    if dist.get_rank() == 1:
        _train(ddp, range(4, 5))
        saved = things["hook"].state_dict()
    assert things["hook"].state_dict()["pending"], "giving up on it has harmed the step"

    # Rank 1's state has the gradient that rank 0's lacks.
    ddp, things = _job(**STALE)
    things["hook"].load_state_dict(saved)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = _train(ddp, range(5, 8))
    assert any("all skip one update" in str(each.message) for each in caught) == dist.get_rank()
    assert not any(each.any() for each in history[0])
    assert_same_on_all_ranks(history)


def test_a_gradient_that_is_late_is_left_out_and_all_ranks_resume_alike():
    run_ranks(2, _a_stalled_rank)
