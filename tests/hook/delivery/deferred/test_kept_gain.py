"""Loops of real programs, in which every update stays deferred until its layer runs."""

import functools
import io
import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.delivery.deferred.step import PendingStep
from hook.deferring import STEPS, deferring, like_stock, pending, usual_loop
from hook.harness import Mlp, assert_close, batch, loss_of, seeded, weights
from ranks import run_ranks

adamw = functools.partial(optim.AdamW, lr=0.01, eps=1e-4)


def _wholly_deferred(run, make_model=Mlp, steps=STEPS - 4):
    ddp, counts = like_stock(run, make_model, shares=(1,), deferred_steps=steps)
    assert set(counts[-steps:]) == {len(list(ddp.parameters()))}, counts


def _by_hand(ddp):
    optimizer = adamw(ddp.parameters())
    for step in range(STEPS):
        loss_of(ddp, step).backward()
        with_gradients = [each for each in ddp.parameters() if each.grad is not None]
        nn.utils.clip_grad_norm_(with_gradients, 0.1, foreach=None if step % 2 else False)
        optimizer.step()
        assert sum(each.numel() for each in ddp.parameters() if each.requires_grad)
        for each in ddp.parameters():
            each.grad = None


def _resumed(ddp):
    """The optimizer adopts the checkpoint's tensors, so those show each update."""
    first = adamw(ddp.parameters())
    usual_loop(ddp, lambda _: first)
    torch.save([ddp.state_dict(), first.state_dict()], file := io.BytesIO())
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    ddp.load_state_dict(checkpoint[0])
    (optimizer := adamw(ddp.parameters())).load_state_dict(checkpoint[1])
    usual_loop(ddp, lambda _: optimizer)
    return checkpoint[1]["state"][0]["exp_avg"].clone()


def _averaging(ddp):
    ema = optim.swa_utils.get_ema_multi_avg_fn(0.9)
    average = optim.swa_utils.AveragedModel(ddp.module, multi_avg_fn=ema)

    def loss(ddp, step):
        value = loss_of(ddp, step)
        average.update_parameters(ddp.module)
        return value

    usual_loop(ddp, loss=loss)
    return weights(average)


def _one_optimizer_for_two_modules():
    results = []
    for wrap in (DistributedDataParallel, functools.partial(deferring, shares=(1,))):
        both = nn.Sequential(wrap(seeded(lambda: nn.Linear(8, 8))), wrap(seeded(Mlp)))
        seen = usual_loop(both, adamw)
        assert wrap is DistributedDataParallel or list(map(pending, both)) == [2, 6]
        results.append((seen, weights(both)))
    assert_close(*results)


def _updating_beside_the_forward_pass():
    """The first layer waits for the others' updates, which no read sets off."""
    ddp = deferring(seeded(Mlp), shares=(1,))
    usual_loop(ddp)

    def wait(*_):
        deadline = time.monotonic() + 60
        while pending(ddp):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    assert pending(ddp) == 6
    ddp.module.first.register_forward_pre_hook(wait)
    loss_of(ddp, 0)


def _loops():
    _updating_beside_the_forward_pass()
    for run in (_by_hand, _resumed, _averaging):
        _wholly_deferred(run)
    _one_optimizer_for_two_modules()


def test_clearing_by_hand_resuming_averaging_and_two_modules():
    run_ranks(2, _loops)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x).tanh()


def _in_place(block, backend):
    block.compile(backend=backend, fullgraph=True)
    return block


def _its_forward(block, backend):
    block.forward = torch.compile(block.forward, backend=backend)
    return block


@mock.patch.object(PendingStep, "settle_in_background", lambda _: None)
def _compiled_blocks(backend):
    for compile_block in (torch.compile, _in_place, _its_forward):
        torch.compiler.reset()
        counter, left = CompileCounterWithBackend(backend), []

        def run(ddp, counter=counter, compile_block=compile_block, left=left):
            for at, block in enumerate(ddp.module):
                ddp.module[at] = compile_block(block, backend=counter)
            if ddp._comm_hooks:
                between = mock.Mock(side_effect=lambda x: (left.append(pending(ddp)), x)[1])
                ddp.module.insert(1, nn.Identity())
                ddp.module[1].forward = between
            return usual_loop(ddp, loss=lambda ddp, step: ddp(batch(step).requires_grad_()).sum())

        _wholly_deferred(run, lambda: nn.Sequential(_Block(), _Block(), _Block()))
        assert left[-1] == 4
        assert counter.frame_count <= 3


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_blocks_that_are_compiled_one_by_one(backend):
    run_ranks(2, _compiled_blocks, backend)


def _telling():
    with mock.patch.object(logging.getLogger("bucketline"), "warning") as warning:
        usual_loop(deferring(seeded(Mlp)))
        warning.assert_not_called()
        ddp = deferring(seeded(Mlp), shares=(0,))
        usual_loop(ddp)
    assert warning.call_count == (dist.get_rank() == 0)
    assert dist.get_rank() or "the saved plan defers nothing" in warning.call_args.args[1]


def test_the_log_says_once_that_it_gains_nothing():
    run_ranks(2, _telling)
