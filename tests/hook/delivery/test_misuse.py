"""Loops that would go wrong with staleness are refused, and those that only resemble them run."""

import pytest
import torch

import bucketline
from hook.delivery.test_staleness import train_scaled
from hook.harness import Mlp, assert_identical, hooked, loss_of, seeded, sgd, train, weights
from ranks import run_ranks


def _unknown_scaler():
    for given in (None, torch.amp.GradScaler("cpu")):
        ddp = hooked(seeded(Mlp), staleness=1, grad_scaler=given)
        with pytest.raises(RuntimeError, match="pass it as grad_scaler="):
            train_scaled(ddp, torch.amp.GradScaler("cpu"), range(1))
        assert_identical(weights(ddp), weights(seeded(Mlp)))

    for fused in (False, True):
        ddp, scaler = hooked(Mlp(), staleness=1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(ddp.parameters(), fused=fused)
        scaler.scale(loss_of(ddp, 0)).backward()
        with pytest.raises(RuntimeError, match="pass it as grad_scaler="):
            scaler.step(optimizer) if fused else scaler.unscale_(optimizer)

    # Watching for a scaler neither disturbs clipping nor outlasts the first update.
    ddp = hooked(Mlp(), ddp={"find_unused_parameters": True}, staleness=1, warmup_steps=0)
    loss_of(ddp, 0).backward()
    assert type(torch.nn.utils.clip_grad_norm_(ddp.parameters(), 1, foreach=True)) is torch.Tensor
    torch.optim.SGD(ddp.parameters(), 0.1).step()
    assert {type(each.grad) for each in ddp.parameters()} == {torch.Tensor}

    stale = hooked(Mlp(), staleness=1, warmup_steps=1)
    train_scaled(stale, torch.amp.GradScaler("cpu", enabled=False), range(3))
    # Another model's scaler is none of this hook's business.
    train_scaled(hooked(Mlp()), torch.amp.GradScaler("cpu"), range(3))
    train(stale, 3)
    assert bucketline.state_of(stale).report().steps == 6


def test_a_scaler_that_was_not_passed_is_refused_before_the_first_update():
    run_ranks(2, _unknown_scaler)


def _run(pattern, passes):
    """After each pass the optimizers step that `pattern(pass)` names."""
    ddp = hooked(Mlp(), staleness=1)
    parts = {"a": ddp.module.first, "b": ddp.module.last}
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in parts.items()}
    for number in range(passes):
        ddp.zero_grad()
        loss_of(ddp, number).backward()
        for name in pattern(number):
            optimizers[name].step()
    return bucketline.state_of(ddp).report().steps


def _turns():
    gans = [
        (lambda number: "ab"[number % 2], 7),  # both networks in one module
        (lambda number: "a" * (number % 2), 7),  # a discriminator in a module of its own
        (lambda number: "a" if number % 6 else "b", 19),
        (lambda number: "a" if number < 110 else "ab"[number % 2], 118),
    ]
    for pattern, passes in gans:
        with pytest.raises(RuntimeError, match=r"as in a GAN\. Use staleness=0"):
            _run(pattern, passes)
    harmless = [
        lambda number: "ab",
        lambda number: "" if number in (3, 5, 14) else "a",
        lambda number: "a" if number < 12 else "b",
    ]
    assert [_run(pattern, 30) for pattern in harmless] == [30] * 3

    scaler = torch.amp.GradScaler("cpu")
    skipping = hooked(Mlp(), staleness=1, grad_scaler=scaler)
    assert train_scaled(skipping, scaler, range(14), overflowing=range(1, 14, 2))[-1] == 2**9


def test_passes_that_take_turns_between_optimizers_are_refused():
    run_ranks(2, _turns)


def _not_cleared():
    def step(ddp, optimizer=None):
        loss_of(ddp, 0).backward()
        if optimizer is not None:
            optimizer.step()

    for views in (False, True):
        ddp = hooked(Mlp(), ddp={"gradient_as_bucket_view": views}, staleness=1, warmup_steps=1)
        train(ddp, 110 if views else 3, optimizer=(optimizer := sgd(ddp)))
        optimizer.zero_grad(set_to_none=False)
        step(ddp, optimizer)
        before = weights(ddp)
        with pytest.raises(RuntimeError, match=r"Call zero_grad\(\) between steps"):
            step(ddp, optimizer)
        assert_identical(weights(ddp), before)

    without_optimizer = hooked(Mlp(), staleness=1, warmup_steps=1)
    with pytest.raises(RuntimeError, match=r"Call zero_grad\(\) between steps"):
        for _ in range(4):
            step(without_optimizer)

    # Gradients may pile up where nothing is updated, but not reach an update a step later.
    ddp = hooked(Mlp(), staleness=1, warmup_steps=1)
    train(ddp, 6, optimizer=sgd(ddp.module.last))
    with pytest.raises(RuntimeError, match=r"Call zero_grad\(\) between steps"):
        train(ddp, 1)


def test_gradients_that_were_not_cleared_are_refused_before_their_update():
    run_ranks(2, _not_cleared)
