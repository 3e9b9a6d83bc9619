"""staleness=1, against one process that applies each gradient a step late."""

import contextlib
import functools
import math
import threading

import pytest
import torch
import torch.distributed as dist

import bucketline
from hook.harness import (
    WAYS,
    Mlp,
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    gradients,
    hooked,
    loss_of,
    on_2_and_3_ranks,
    seeded,
    sgd,
    train,
    weights,
)
from hook.models import ChannelsLast, Interleaved, Sparse, loss_with_unused
from hook.references import assert_delayed, delayed
from ranks import run_ranks


def _delays():
    for way, plan in zip(WAYS, ("auto", "wfbp", "single"), strict=True):
        for make_model in (Mlp, Interleaved):
            ddp = hooked(seeded(make_model), way, staleness=1, warmup_steps=3, plan=plan)
            history = train(ddp, 14)
            assert_delayed(history, delayed(make_model, 14, 3), 3)
            assert_same_on_all_ranks(history)
    ddp = hooked(seeded(Mlp), ddp={"gradient_as_bucket_view": True}, staleness=1)
    assert_delayed(train(ddp, 14), delayed(Mlp, 14, 10), 10)


@on_2_and_3_ranks
def test_each_gradient_is_applied_once_and_one_step_late(ranks):
    """The optimizer has momentum and weight decay, which would act on the filling step's zeros."""
    run_ranks(ranks, _delays)


def _waits_for_final_buckets():
    for ddp, fill in (({}, 1), ({"static_graph": True}, 2), ({"find_unused_parameters": True}, 0)):
        module = hooked(seeded(Interleaved), "bare", ddp, staleness=1, warmup_steps=0)
        assert_delayed(train(module), delayed(Interleaved, 6, fill), fill)


def test_the_pipeline_starts_once_the_buckets_are_final():
    run_ranks(2, _waits_for_final_buckets)


def _closure():
    for by_name in (False, True):
        ddp = hooked(seeded(Mlp), staleness=1, warmup_steps=2)
        optimizer = sgd(ddp)

        def closure(step, ddp=ddp):
            ddp.zero_grad()
            loss_of(ddp, step).backward()

        for step in range(5):
            this_step = functools.partial(closure, step)
            optimizer.step(closure=this_step) if by_name else optimizer.step(this_step)
            assert all(each is not None for each in gradients(ddp))
        assert_close(weights(ddp), delayed(Mlp, 5, 2)[-1])


def test_an_optimizer_given_a_closure_also_skips_the_filling_step():
    run_ranks(2, _closure)


def _unused():
    expected = delayed(Mlp, 9, 1, loss_with_unused)
    assert expected[3][2] is None and expected[2][2] is not None
    for views in (False, True):
        ddp = {"find_unused_parameters": True, "gradient_as_bucket_view": views}
        module = hooked(seeded(Mlp), ddp=ddp, staleness=1, warmup_steps=1)
        assert_delayed(train(module, 9, loss_with_unused), expected, 1)

    # Where gradients are zeroed in place, DDP leaves the zeros for a parameter that no rank used.
    module = hooked(seeded(Mlp), ddp={"find_unused_parameters": True}, staleness=1, warmup_steps=1)
    optimizer = sgd(module)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        loss_with_unused(module, step).backward()
        optimizer.step()
    assert_close(gradients(module), expected[2])


@on_2_and_3_ranks
def test_a_parameter_that_goes_unused_still_gets_its_pending_gradient(ranks):
    run_ranks(ranks, _unused)


def train_scaled(ddp, scaler, steps, overflowing=(), optimizer=None):
    """Returns the scale after each step. Only rank 1 overflows."""
    optimizer, scales = optimizer or sgd(ddp), []
    for step in steps:
        optimizer.zero_grad()
        factor = math.inf if step in overflowing and dist.get_rank() == 1 else 1
        scaler.scale(loss_of(ddp, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def _grad_scaler():
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
    ddp = hooked(seeded(Mlp), staleness=1, warmup_steps=2, grad_scaler=scaler)
    scales = train_scaled(ddp, scaler, range(11), overflowing=(2, 6, 7))
    assert scales == [64, 128, 64, 64, 128, 128, 64, 32, 32, 64, 64]
    assert_close(weights(ddp), delayed(Mlp, 11, 3, skipped=(2, 6, 7))[-1])


@on_2_and_3_ranks
def test_grad_scaler_sees_an_overflow_at_once_and_the_right_scale_always(ranks):
    run_ranks(ranks, _grad_scaler)


def _accumulation():
    def both_halves(model, step, rank):
        return loss_of(model, 2 * step, rank) + loss_of(model, 2 * step + 1, rank)

    def run(first_half, **ddp):
        module = hooked(seeded(Mlp), ddp=ddp, staleness=1, warmup_steps=2)
        optimizer = sgd(module)
        for step in range(6):
            optimizer.zero_grad(set_to_none=False)
            with first_half(module):
                loss_of(module, 2 * step).backward()
            loss_of(module, 2 * step + 1).backward()
            torch.autograd.grad(loss_of(module.module, 0), list(module.parameters()))
            optimizer.step()
        return weights(module)

    for views in (False, True):
        actual = run(lambda module: module.no_sync(), gradient_as_bucket_view=views)
        assert_close(actual, delayed(Mlp, 6, 2, both_halves)[-1])
        with pytest.raises(RuntimeError, match=r"under ddp\.no_sync\(\)"):
            run(contextlib.nullcontext, gradient_as_bucket_view=views)
    with pytest.raises(ValueError, match="cannot delay sparse"):
        hooked(Sparse(), staleness=1)


def test_accumulation_works_with_no_sync_and_is_refused_without():
    run_ranks(2, _accumulation)


def _join():
    steps = (4, 8)
    ddp = hooked(seeded(Mlp), staleness=1, warmup_steps=2)
    with ddp.join(divide_by_initial_world_size=False):
        train(ddp, steps[dist.get_rank()])
    expected = delayed(Mlp, 8, 2, active=lambda step: [r for r in (0, 1) if step < steps[r]])
    assert_close(weights(ddp), expected[-1])


def test_a_pending_gradient_keeps_the_divisor_of_its_own_step_under_join():
    run_ranks(2, _join)


def _flush():
    options = {"staleness": 1, "warmup_steps": 2, "deterministic": True}
    expected = train(hooked(seeded(ChannelsLast), **options), 7)
    ddp = hooked(seeded(ChannelsLast), **options)
    optimizer = sgd(ddp)
    for step in range(7):
        train(ddp, range(step, step + 1), optimizer=optimizer)
        if step % 2 == dist.get_rank():
            bucketline.state_of(ddp).flush()
    assert_identical(weights(ddp), expected[-1])


def test_flush_loses_nothing_and_needs_no_other_rank():
    run_ranks(2, _flush)


def _overlap():
    ddp = hooked(seeded(Mlp), staleness=1, warmup_steps=1, plan="wfbp")
    train(ddp, 2)
    # Rank 1 begins step 2 only once rank 0 has ended it.
    if dist.get_rank() == 1:
        dist.barrier()
    train(ddp, range(2, 3))
    if dist.get_rank() == 0:
        flush = threading.Thread(target=bucketline.state_of(ddp).flush)
        flush.start()
        flush.join(0.2)
        assert flush.is_alive()
        dist.barrier()
        flush.join()


def test_a_step_does_not_wait_for_its_own_gradients_but_flush_does():
    run_ranks(2, _overlap)
