"""Each deferred update is applied once, whatever interrupts it, or else the job fails."""

import contextlib
import gc
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline._hook.delivery.deferred import agreement, optimizers
from bucketline._hook.delivery.deferred.placeholder import Placeholder
from hook.deferring import deferring, like_stock, pending, sgd, usual_loop
from hook.harness import Mlp, assert_close, hooked, loss_of, seeded, train, weights
from ranks import run_ranks


@contextlib.contextmanager
def _in_the_middle_of_updates(action):
    """After the momentum has changed, and before the weight has."""
    add = torch.Tensor.add_

    def acting(tensor, other, *, alpha=1):
        if alpha < 0:
            action()
        return add(tensor, other, alpha=alpha)

    with mock.patch.object(torch.Tensor, "add_", acting):
        yield


def _signal_once(number):
    numbers = [number]

    def send():
        if numbers:
            os.kill(os.getpid(), numbers.pop())
            time.sleep(0.05)

    return send


def _interrupted(ddp):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def after_step(step, _):
        if step != 5:
            return None
        if ddp._comm_hooks:
            interrupting = _in_the_middle_of_updates(_signal_once(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt), interrupting:
                loss_of(ddp, 0)
        return weights(ddp)

    return usual_loop(ddp, after_step=after_step)


def _saving_in_a_handler(ddp):
    saved = []
    signal.signal(signal.SIGUSR1, lambda *_: saved.append(weights(ddp)))

    def after_step(step, _):
        if step == 5 and ddp._comm_hooks:
            with _in_the_middle_of_updates(_signal_once(signal.SIGUSR1)), torch.no_grad():
                loss_of(ddp, 0)
        elif step == 5:
            saved.append(weights(ddp))

    usual_loop(ddp, after_step=after_step)
    return saved


def _short_of_memory(ddp):
    """No machine has the room that the updates of step 5 ask for at first."""
    empty = torch.empty

    def after_step(step, _):
        if step == 5 and ddp._comm_hooks and dist.get_rank() == 0:
            greedy = mock.patch("torch.empty", lambda size, **named: empty(size << 45, **named))
            with greedy:
                with pytest.raises(RuntimeError, match="alloc"):
                    loss_of(ddp, 0)
                assert pending(ddp) == 6

    return usual_loop(ddp, after_step=after_step)


def _outliving_its_ddp_module():
    results = []
    for wrap in (DistributedDataParallel, deferring):
        ddp = wrap(model := seeded(Mlp))
        usual_loop(ddp)
        assert wrap is not deferring or pending(ddp)
        del ddp
        gc.collect()
        results.append(weights(model))
    assert_close(*results)


def _collecting_in_a_step():
    """A dead model's finalizers run while torch goes through its step hooks."""
    gc.disable()
    dead = [deferring(seeded(Mlp))]
    dead.append(dead)
    usual_loop(dead[0])
    del dead
    postpone = optimizers._postpone

    def collecting(*arguments):
        gc.collect(0)
        return postpone(*arguments)

    with mock.patch.object(optimizers, "_postpone", collecting):
        like_stock(usual_loop, Mlp)
    gc.enable()


def _freezing(ddp):
    optimizer = optim.AdamW(ddp.parameters(), 0.01, eps=1e-4)
    for step in range(12):
        ddp.module.first.requires_grad_(step // 4 == 1)
        optimizer.zero_grad()
        loss_of(ddp, step).backward()
        optimizer.step()


def _two_graphs(ddp):
    """The second backward pass begins with no forward pass that would have unlocked anything."""
    optimizer = sgd(ddp.parameters())
    for step in range(8):
        loss, penalty = loss_of(ddp, step), sum(each.sum() for each in ddp.parameters())
        loss.backward()
        if step % 2:
            penalty.backward()
        optimizer.step()
        optimizer.zero_grad()


def _survived():
    for run in (_interrupted, _saving_in_a_handler, _short_of_memory):
        like_stock(run, Mlp, shares=(1,), deferred_steps=12)
    _outliving_its_ddp_module()
    _collecting_in_a_step()
    finding = {"find_unused_parameters": True}
    like_stock(_freezing, Mlp, ddp=finding, shares=(1,), deferred_steps=6)
    like_stock(_two_graphs, Mlp, shares=(1,), deferred_steps=2)


def test_signals_full_memory_and_the_collector_lose_no_update():
    run_ranks(2, _survived)


def _failing_halfway():
    usual_loop(ddp := deferring(seeded(Mlp), shares=(1,)))
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(bucketline.PeerError, match=r"rank 1.*deferred update"):
            usual_loop(ddp)
        return
    failing = _in_the_middle_of_updates(mock.Mock(side_effect=MemoryError("none left")))
    with failing, pytest.raises(bucketline.Error, match=r"none left.*last checkpoint"):
        loss_of(ddp, 0)
    with pytest.raises(bucketline.Error, match="last checkpoint"):
        weights(ddp)


def _drifting(step_of_drift):
    model = seeded(Mlp)

    def drift(step, _):
        if step == step_of_drift and dist.get_rank() == 1:
            model.last.bias.data.view(torch.int32)[0] += 1

    usual_loop(deferring(model), after_step=drift)


def _checksums():
    with mock.patch.multiple(agreement, STEPS_PER_CHECKSUM=6, _STEPS_UNTIL_READING=2):
        _drifting(None)
        _drifting(0)  # before anything is deferred, so it is the program's own doing
        with pytest.raises(bucketline.MismatchError, match="weights of rank 1 differ") as caught:
            _drifting(12)
    assert caught.value.ranks == (1,)


def test_an_update_that_fails_halfway_fails_the_job():
    run_ranks(2, _failing_halfway)


def test_replicas_that_differ_in_one_bit_are_found():
    run_ranks(3, _checksums)


def _training_without_it():
    train(hooked(seeded(Mlp)))
    assert not optimizers.optimizers._global_optimizer_pre_hooks
    assert Placeholder not in torch.utils._foreach_utils._foreach_supported_types
    assert "bucketline-update" not in [each.name for each in threading.enumerate()]


def test_nothing_global_changes_until_it_is_turned_on():
    run_ranks(2, _training_without_it)
