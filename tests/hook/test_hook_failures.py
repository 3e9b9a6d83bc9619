"""Ranks that disagree, die or stall, and backward passes that end midway."""

import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from hook.harness import (
    WAYS,
    Mlp,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    gradients,
    hooked,
    loss_of,
    seeded,
    train,
)
from ordering import meet
from ranks import run_ranks


def _disagreement():
    for way in WAYS:
        with pytest.raises(bucketline.MismatchError, match="compression") as caught:
            train(hooked(Mlp(), way, compression="fp16" if dist.get_rank() == 1 else None))
        assert caught.value.ranks == (1,)


def test_ranks_with_different_options_fail_at_set_up():
    run_ranks(3, _disagreement)


def _killed(options):
    ddp = hooked(Mlp(), **options)
    train(ddp, 3)
    meet()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(bucketline.PeerError, match="rank 1") as caught:
        train(ddp, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert bucketline.state_of(ddp).state_dict()["steps"] >= 3
    bucketline.state_of(ddp).close()
    return caught.value.ranks


@pytest.mark.parametrize(
    "options",
    [{"plan": "wfbp"}, {"transport": "tcp"}, {"staleness": 1, "warmup_steps": 1}],
    ids=("wfbp", "tcp", "stale"),
)
def test_backward_names_a_rank_that_was_killed(options):
    assert run_ranks(5, _killed, options, victims=(1,)) == [(1,), None, (1,), (1,), (1,)]


def _absent():
    ddp = hooked(Mlp(), timeout=3)
    train(ddp, 2)
    if dist.get_rank() != 2:
        with pytest.raises(bucketline.CollectiveTimeout) as caught:
            train(ddp, 1)
        assert caught.value.ranks == (2,)
    dist.barrier()


def test_backward_names_a_rank_that_never_arrives():
    run_ranks(3, _absent)


def die_midway(ddp, layer):
    def die(_):
        raise MemoryError

    handle = layer.weight.register_hook(die)
    with pytest.raises(MemoryError):
        loss_of(ddp, 0).backward()
    handle.remove()


def _dead_pass():
    def run(ddp):
        train(ddp, 2)
        die_midway(ddp, ddp.module.first)
        with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
            ddp(batch(0))
        ddp.reducer._reset_state()
        return train(ddp)

    expected = run(DistributedDataParallel(seeded(Mlp)))
    for plan in ("wfbp", "single"):
        assert_close(run(hooked(seeded(Mlp), plan=plan)), expected)

    ddp = hooked(Mlp(), plan="wfbp")
    train(ddp, 2)
    die_midway(ddp, ddp.module.first if dist.get_rank() else ddp.module.middle)
    dist.barrier()  # or the mismatch could reach a rank before its own pass has died
    ddp.reducer._reset_state()
    with pytest.raises(bucketline.MismatchError):
        train(ddp)


def test_training_goes_on_after_a_dead_pass_only_if_all_ranks_got_as_far():
    run_ranks(2, _dead_pass)


def _dead_pass_unseen():
    for plan in ("single", "wfbp"):
        ddp = hooked(seeded(Mlp), plan=plan)
        train(ddp, 2)
        die_midway(ddp, ddp.module.first)
        ddp.reducer._reset_state()
        ddp.zero_grad()
        loss = loss_of(ddp.forward, 0)
        dist.barrier()  # or a rank could hear of the other's giving up in an earlier step
        if plan == "single":
            loss.backward()
            assert_same_on_all_ranks(gradients(ddp))
        else:
            with pytest.raises(RuntimeError, match="buckets that were still being sent"):
                loss.backward()


def test_without_a_forward_hook_a_dead_pass_is_dropped_only_if_nothing_was_sent():
    run_ranks(2, _dead_pass_unseen)


def _lost_last_step():
    ddp = hooked(Mlp(), staleness=1, warmup_steps=1)
    train(ddp, 2)
    bucketline.state_of(ddp).flush()
    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    train(ddp, 1)
    dist.send(torch.zeros(1), 1)
    with pytest.raises(bucketline.PeerError):
        bucketline.state_of(ddp).close()
    with pytest.warns(UserWarning, match="lacks the last step's gradient"):
        saved = bucketline.state_of(ddp).state_dict()
    assert (saved["steps"], saved["pending"]) == (3, {})


def test_a_stale_gradient_that_never_arrived_is_neither_saved_nor_passed_over():
    run_ranks(2, _lost_last_step, victims=(1,))
