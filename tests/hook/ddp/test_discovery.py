"""How a state that is registered by hand learns its DDP module."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel

import bucketline
from hook.harness import Mlp, assert_close, batch, hooked, like_stock, loss_of, seeded, train
from ranks import run_ranks


def _watchers():
    return len(modules._global_forward_pre_hooks)


def _lifetime():
    before = _watchers()
    kept = [hooked(Mlp()), hooked(Mlp(), "attach")]
    bucketline.HookState()
    (closed := bucketline.HookState()).close()
    assert _watchers() == before
    kept += [closed, ddp := hooked(Mlp(), "bare")]
    assert _watchers() == before + 1
    ddp(batch(0))
    assert _watchers() == before


def _ways_of_calling():
    """On a group of its own, so that a hook which took the default one would be wrong."""
    groups = [dist.new_group([rank]) for rank in range(2)]
    own = {"process_group": groups[dist.get_rank()], "bucket_cap_mb": 25}
    like_stock(
        run=functools.partial(train, loss=lambda ddp, step: loss_of(ddp.forward, step)),
        way="bare",
        ddp=own,
    )
    like_stock(run=lambda ddp: train(torch.compile(ddp, backend="eager"), 2), way="bare", ddp=own)

    def whole_step(ddp):
        torch.compile(lambda x: ddp(x).sum().backward(), backend="eager")(batch(0))
        return [each.grad for each in ddp.parameters()]

    like_stock(run=whole_step, way="bare", ddp=own)

    def around_ours(states, bucket):
        return bucketline.comm_hook(states["ours"], bucket)

    ddp = DistributedDataParallel(seeded(Mlp), **own)
    ddp.register_comm_hook({"ours": bucketline.HookState()}, around_ours)
    assert_close(train(ddp), train(DistributedDataParallel(seeded(Mlp), **own)))

    waiting = bucketline.HookState()
    torch.compile(Mlp(), backend="eager", fullgraph=True)(batch(0))
    waiting.close()


def _too_late():
    ddp = DistributedDataParallel(Mlp())
    loss = loss_of(ddp, 0)
    ddp.register_comm_hook(bucketline.HookState(), bucketline.comm_hook)
    with pytest.raises(RuntimeError, match="make the HookState before that pass"):
        loss.backward()


def _all():
    _lifetime()
    _ways_of_calling()
    _too_late()


def test_a_forward_hook_finds_the_module_and_comes_off():
    run_ranks(2, _all)


def _without_inputs():
    ddp = hooked(Mlp(), "bare", staleness=1)
    if dist.get_rank() == 0:
        with (
            pytest.raises(RuntimeError, match=r"staleness needs the DDP module.*attach"),
            ddp.join(),
        ):
            pass
    else:
        with ddp.join():
            train(ddp, 1)


def test_an_option_that_needs_the_module_says_so_on_a_rank_without_inputs():
    run_ranks(2, _without_inputs, victims=(1,))
