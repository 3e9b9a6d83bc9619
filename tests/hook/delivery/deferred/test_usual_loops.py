"""Loops that train the model of stock DDP, and keep their updates deferred."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import bucketline
from hook.deferring import STEPS, Tied, deferring, like_stock, pending, sgd, usual_loop
from hook.harness import (
    WAYS,
    Mlp,
    assert_identical,
    assert_same_on_all_ranks,
    gradients,
    hooked,
    loss_of,
    seeded,
    weights,
)
from hook.models import ChannelsLast, Interleaved, loss_with_unused
from pretended_hosts import pretend_hosts
from ranks import run_ranks

# A large eps, since Adam makes whole steps of gradients that are only rounding noise.
ADAM = {"lr": 0.01, "eps": 1e-4}
OPTIMIZERS = [
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    functools.partial(optim.Adam, amsgrad=True, **ADAM),
    functools.partial(optim.AdamW, fused=True, **ADAM),
    *(optim.Adafactor, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
]


def _muon_and_adamw(ddp):
    """Without clipping, since Muon computes in bfloat16, which makes much of a last bit."""
    optimizers = [
        optim.Muon([each for each in ddp.parameters() if each.ndim == 2]),
        optim.AdamW([each for each in ddp.parameters() if each.ndim != 2], **ADAM),
    ]
    for step in range(STEPS):
        with torch.autocast("cpu"):
            loss = loss_of(ddp, step)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        ddp.zero_grad()


def _optimizers():
    for make in OPTIMIZERS:
        like_stock(functools.partial(usual_loop, make_optimizer=make), Mlp)
    for way in WAYS:
        like_stock(usual_loop, way=way)
    like_stock(_muon_and_adamw, Mlp, close=assert_identical)


def test_optimizers():
    run_ranks(2, _optimizers)


def _scheduled(ddp, lr):
    first, *others = ddp.parameters()
    groups = [{"params": [first], "weight_decay": 0.5}, {"params": others}]
    optimizer = optim.AdamW(groups, lr=lr(0.01), eps=1e-4)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
    if isinstance(lr(0.0), torch.Tensor):
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        loss_of(ddp, step).backward()
        nn.utils.clip_grad_value_(ddp.parameters(), 0.02)
        optimizer.step()
        scheduler.step()


def _scaled(ddp, *, fused, clips):
    optimizer = optim.AdamW(ddp.parameters(), fused=fused, **ADAM)
    scaler, scales = torch.amp.GradScaler("cpu", growth_interval=3), []
    for step in range(STEPS):
        # Step 7 overflows on one rank. In step 12 only the sum of squares does.
        factor = {7: torch.inf if dist.get_rank() == 1 else 1, 12: 1e17}.get(step, 1)
        scaler.scale(loss_of(ddp, step) * factor).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.1, foreach=step % 2 == 0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales[7] < scales[6]
    assert scales[12] >= scales[11]
    return scales


def _accumulating(ddp, *, syncs_each):
    optimizer = sgd(ddp.parameters())
    for step in range(2 * STEPS):
        with contextlib.nullcontext() if step % 2 or syncs_each else ddp.no_sync():
            loss_of(ddp, step).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def _with_closure(ddp):
    """As Lightning steps."""
    optimizer = optim.AdamW(ddp.parameters(), **ADAM)

    def closure(step):
        loss = loss_of(ddp, step)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
        return loss.detach()

    return [optimizer.step(functools.partial(closure, step)) for step in range(STEPS)]


def _loops():
    for are_views in (False, True):
        ddp = {"gradient_as_bucket_view": are_views}
        for lr in (float, torch.tensor):
            like_stock(functools.partial(_scheduled, lr=lr), Mlp, ddp=ddp)
        for fused in (False, True):
            run = functools.partial(_scaled, fused=fused, clips=fused == are_views)
            like_stock(run, Mlp, ddp=ddp, deferred_steps=STEPS - 5)
        for syncs_each in (False, True):
            like_stock(functools.partial(_accumulating, syncs_each=syncs_each), Mlp, ddp=ddp)
        like_stock(_with_closure, Mlp, ddp=ddp)


def test_schedulers_scaling_accumulation_and_closures():
    run_ranks(2, _loops)


def _keeping_zeros(ddp):
    optimizer, seen = sgd(ddp.parameters()), []
    for step in range(STEPS):
        loss_with_unused(ddp, step).backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
        optimizer.step()
        if step % 7 == 5:
            seen.append(gradients(ddp))
        if step % 4:
            optimizer.zero_grad(set_to_none=step % 4 == 1)
    return seen


def _unclipped(ddp):
    optimizer = optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(STEPS):
        loss_of(ddp, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def _models():
    for are_views in (False, True):
        finding = {"find_unused_parameters": True, "gradient_as_bucket_view": are_views}
        like_stock(_keeping_zeros, Mlp, ddp=finding, shares=(1,))
    like_stock(usual_loop, ddp={"static_graph": True}, deferred_steps=STEPS - 4)
    like_stock(usual_loop, Interleaved, shares=(1, 0.5))
    like_stock(usual_loop, ChannelsLast, shares=(1,))
    like_stock(usual_loop, lambda: Mlp(300))


def test_unused_parameters_and_unusual_layouts():
    run_ranks(3, _models)


def _joining(ddp, *, divides_by_all):
    optimizer = sgd(ddp.parameters())
    with ddp.join(divide_by_initial_world_size=divides_by_all):
        for step in range(STEPS - 3 * dist.get_rank()):
            loss_of(ddp, step).backward()
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def _join():
    for divides_by_all in (True, False):
        run = functools.partial(_joining, divides_by_all=divides_by_all)
        like_stock(run, Mlp, deferred_steps=STEPS - 10)


def test_join():
    run_ranks(3, _join)


def _like_the_plain_hook(hosts):
    pretend_hosts(hosts)
    for compression in (None, "bf16", "int8", "int4"):
        options = {"compression": compression, "deterministic": True}
        plain, ours = hooked(seeded(Tied), **options), deferring(seeded(Tied), **options)
        for run in (_unclipped, usual_loop):
            run(plain)
            run(ours)
            assert bool(pending(ours)) == (run is _unclipped)
            assert_identical(weights(ours), weights(plain))

    # Rounding errors are carried over also where a group is cut in two.
    losses = []
    for make in (hooked, deferring):
        ddp = make(seeded(Tied), compression="int8")
        losses.append(torch.stack([loss for loss, *_ in usual_loop(ddp)]))
        residuals = bucketline.state_of(ddp).state_dict()["residuals"]
        assert any(each.any() for each in residuals.values())
    assert pending(ddp)
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
    assert_same_on_all_ranks(weights(ddp))


@pytest.mark.parametrize("hosts", ["aa", "aba"])
def test_compression_and_the_hierarchy_give_the_plain_hooks_bits(hosts):
    run_ranks(len(hosts), _like_the_plain_hook, hosts)
