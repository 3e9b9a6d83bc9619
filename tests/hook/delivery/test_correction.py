"""correct_staleness, against one process that keeps the optimizer's own weights."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

import bucketline
from hook.delivery.test_staleness import train_scaled
from hook.harness import (
    Mlp,
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    hooked,
    loss_of,
    seeded,
    sgd,
    train,
    weights,
)
from hook.references import Given, delayed
from ranks import run_ranks

STALE = {"staleness": 1, "warmup_steps": 2}


class _Subclass(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class _Several:
    """Not an Optimizer. Its parts have different gains."""

    def __init__(self, model):
        self._parts = [
            optim.Adam(model.first.parameters(), 0.01),
            optim.SGD([*model.middle.parameters(), *model.last.parameters()], 0.1),
        ]

    def zero_grad(self):
        for each in self._parts:
            each.zero_grad()

    def step(self):
        for each in self._parts:
            each.step()


def _with(kind, **options):
    return lambda model: kind(model.parameters(), **{"lr": 0.01, **options})


def _optimizers():
    adam = _with(optim.AdamW)
    cases = [
        (adam, adam, 2.83),
        (_with(optim.AdamW, fused=True), adam, 2.83),
        (_with(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW), adam, 2.83),
        (_with(_Subclass, momentum=0.5), _with(optim.SGD, momentum=0.5), 1.15),
        (*[_with(optim.SGD, momentum=0.9, nesterov=True)] * 2, 1),
        (*[_with(optim.Adagrad)] * 2, 0.4),
        (_Several, _Several, [2.83] * 2 + [0.4] * 4),
    ]
    for make, make_reference, gain in cases:
        ddp = hooked(seeded(Mlp), **STALE)
        history = train(ddp, 8, optimizer=make(ddp.module))
        assert_close(history[-1], delayed(Mlp, 8, 2, gain=gain, make_optimizer=make_reference)[-1])
        assert_same_on_all_ranks(history)


def _turned_off():
    ddp = hooked(seeded(Mlp), correct_staleness=False, **STALE)
    assert_close(train(ddp, 8)[-1], delayed(Mlp, 8, 2, gain=0)[-1])
    assert not bucketline.state_of(ddp).state_dict()["offsets"]
    with pytest.raises(bucketline.MismatchError, match="correct_staleness"):
        hooked(Mlp(), correct_staleness=bool(dist.get_rank()), **STALE)


def _fused_with_a_scaler():
    """A fused optimizer's step runs even after an overflow."""
    scaler = torch.amp.GradScaler("cpu", 64.0)
    ddp = hooked(seeded(Mlp), grad_scaler=scaler, **STALE)
    train_scaled(ddp, scaler, range(9), (5,), _with(optim.AdamW, fused=True)(ddp))
    expected = delayed(Mlp, 9, 2, skipped=(5,), make_optimizer=_with(optim.AdamW))
    assert_close(weights(ddp), expected[-1])


def _other_parameters():
    """Neither one that DDP ignores nor one outside the module is late."""
    model, outside = seeded(Mlp), nn.Parameter(torch.zeros(()))
    model.ignored = nn.Parameter(torch.zeros(()))
    model._ddp_params_and_buffers_to_ignore = ["ignored", ".ignored"]
    ddp = hooked(model, **STALE)

    def loss(module, step):
        return loss_of(module, step) + outside + model.ignored

    train(ddp, 6, loss, optim.SGD([*ddp.parameters(), outside], 1 / 64))
    assert outside.item() == model.ignored.item() == -6 / 64


def _wrapped_again():
    """The first module lives on, and must leave the second's updates alone."""
    first = hooked(model := seeded(Mlp), **STALE)
    train(first, 5)
    plain = seeded(Mlp)
    plain.load_state_dict(model.state_dict())
    for each in (model, plain):
        for parameter in each.parameters():
            parameter.grad = torch.ones_like(parameter)
        sgd(each).step()
    assert_identical(weights(model), weights(plain))


def _a_step_that_raises():
    ddp = hooked(seeded(Mlp), **STALE)
    train(ddp, 5, optimizer=(optimizer := sgd(ddp)))
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train(ddp, range(5, 6), optimizer=optimizer)
    # Their memory holds weights meanwhile.
    assert not bucketline.state_of(ddp).state_dict()["offsets"]
    ddp(torch.zeros(8))
    assert len(bucketline.state_of(ddp).state_dict()["offsets"]) == 6


def _epochs_under_join():
    """Plain SGD has no state, so stock DDP's replicas stay equal too."""
    ddp = hooked(seeded(Mlp), **STALE)
    optimizer = optim.SGD(ddp.parameters(), 0.1)
    for _ in range(4):
        with ddp.join():
            train(ddp, 4 + dist.get_rank(), optimizer=optimizer)
    train(ddp, 3, optimizer=optimizer)
    assert_same_on_all_ranks(weights(ddp))
    assert bucketline.state_of(ddp).state_dict()["offsets"]


def _a_rank_without_offsets():
    ddp = hooked(seeded(Mlp), **STALE)
    train(ddp, 5)
    saved = bucketline.state_of(ddp).state_dict()
    bucketline.state_of(ddp).load_state_dict(saved | ({"offsets": {}} if dist.get_rank() else {}))
    assert_same_on_all_ranks(train(ddp, range(5, 7)))


def _steep_bowl(**options):
    """The distance from the bottom, at a rate that is stable for exact gradients."""
    ddp = hooked(Given(), **options)
    optimizer = optim.SGD(ddp.parameters(), 0.3, momentum=0.9)

    def loss(module, _):
        return module(*(each.detach() - 1 for each in module.parameters()))

    return (train(ddp, 60, loss, optimizer)[-1][0] - 1).abs().max()


def _stability():
    assert _steep_bowl(**STALE) < 0.05
    assert _steep_bowl(correct_staleness=False, **STALE) > 10


def _coarse_weights():
    """Once the updates have stopped, bfloat16 weights come to rest."""
    ddp = hooked(seeded(Mlp).bfloat16(), **STALE)
    train_16 = functools.partial(
        train,
        ddp,
        loss=lambda module, _: module(torch.ones(8).bfloat16()).square().mean(),
        optimizer=(optimizer := sgd(ddp)),
    )
    train_16(6)
    optimizer.param_groups[0]["lr"] = 0
    assert_identical(train_16(30)[-1], train_16(1)[-1])


def _cases():
    _optimizers()
    _turned_off()
    _fused_with_a_scaler()
    _other_parameters()
    _wrapped_again()
    _a_step_that_raises()
    _epochs_under_join()
    _a_rank_without_offsets()
    _stability()
    _coarse_weights()


def test_the_correction_follows_any_optimizer_and_keeps_replicas_equal():
    run_ranks(2, _cases)
