"""Compression and error feedback in the hook."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from hook.deferring import deferring
from hook.harness import (
    Mlp,
    assert_identical,
    assert_same_on_all_ranks,
    hooked,
    loss_of,
    seeded,
    train,
    watching_all_reduces,
)
from hook.models import Interleaved
from hook.references import Given, error, step
from ranks import run_ranks

# The error of two roundings, as a share of the largest gradient of any rank.
BOUNDS = {"fp16": 2 * 2**-11, "bf16": 2 * 2**-8, "int8": 2 / 254, "int4": 2 * 0.104}


def mean_of(history):
    return [torch.stack(each).mean(0) for each in zip(*history, strict=True)]


ONE_BUCKET = {"bucket_cap_mb": 25}


def _bounds():
    for codec, bound in BOUNDS.items():
        ddp = hooked(Given(), ddp=ONE_BUCKET, compression=codec, error_feedback=False)
        history = [step(ddp) for _ in range(12)]
        assert all(bound / 50 < error(each) <= bound for each in history)
        assert_same_on_all_ranks(history)
        sent = bucketline.state_of(ddp).report().bytes_per_step
        assert sent == {"int8": 730 + 3 * 4, "int4": 730 // 2 + 3 * 16}.get(codec, 730 * 2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_small_gradient_survives_beside_a_large_one_in_its_bucket(ranks):
    run_ranks(ranks, _bounds)


def _dtypes():
    expected = train(DistributedDataParallel(seeded(Interleaved)), 3)
    for codec in BOUNDS:
        actual = train(hooked(seeded(Interleaved), compression=codec), 3)
        allowed = 0.03 if codec == "int4" else 0.002
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=allowed)


def test_float64_and_complex_gradients_are_compressed_too():
    run_ranks(2, _dtypes)


def _feedback():
    def mean_error(**options):
        ddp = hooked(Given(), **options)
        return error(mean_of([step(ddp) for _ in range(40)]))

    for codec in ("int8", "int4"):
        without = mean_error(compression=codec, error_feedback=False)
        assert mean_error(compression=codec) < without / 8
    assert mean_error(compression="bf16", error_feedback=True) < mean_error(compression="bf16") / 8


def test_error_feedback_cancels_rounding_errors_and_is_the_default_for_int8_and_int4():
    run_ranks(3, _feedback)


def _follows_scale():
    for codec, staleness in itertools.product(("int8", "int4"), (0, 1)):
        scaler = torch.amp.GradScaler("cpu")
        options = {"compression": codec, "deterministic": True, "staleness": staleness}
        plain = hooked(Given(), warmup_steps=1, **options)
        scaled = hooked(Given(), warmup_steps=1, grad_scaler=scaler, **options)
        # Powers of two round alike, so only a residual at the wrong scale could change a bit.
        for scale in (1024.0, 1024.0, 2.0, 2.0, 4096.0, 8.0):
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
            assert_identical(step(scaled, scale), step(plain))


def test_error_feedback_follows_the_loss_scale():
    run_ranks(2, _follows_scale)


def _not_poisoned():
    for codec, staleness in itertools.product(("int8", "int4"), (0, 1)):
        ddp = hooked(Given(), compression=codec, staleness=staleness, warmup_steps=1)
        history = []
        for number in range(8):
            # One rank has an inf in one parameter, and the other parameter is huge everywhere.
            overflows = number == 3
            factor = math.inf if overflows and dist.get_rank() == 1 else 1.0
            history.append(step(ddp, 1e30 if overflows else 1.0, factor))
        spoilt = 3 + staleness
        assert not history[spoilt][0].isfinite().any()
        assert all(error(each) <= 2 * BOUNDS[codec] for each in history[spoilt + 1 :])


def test_a_non_finite_step_reaches_every_rank_and_leaves_no_trace():
    run_ranks(3, _not_poisoned)


def _spike():
    modes = [(hooked, {}), (hooked, {"staleness": 1, "warmup_steps": 2}), (deferring, {})]
    codecs = [("int4", 1e8), ("int8", 1e8), ("bf16", 1e8), ("fp16", 3e4)]
    for (make, options), (codec, size) in itertools.product(modes, codecs):
        ddp = make(seeded(Mlp), compression=codec, error_feedback=True, **options)
        optimizer, high = torch.optim.SGD(ddp.parameters(), 0.01), []
        for number in range(8):
            is_bad = number in (0, 5) and dist.get_rank() == 1
            (loss_of(ddp, number) * (size if is_bad else 1)).backward()
            if torch.nn.utils.clip_grad_norm_(ddp.parameters(), 1.0) > 1:
                high.append(number)
            optimizer.step()
            optimizer.zero_grad()
        assert high == [0, 5 + options.get("staleness", 0)], (codec, options, high)


def test_one_bad_batch_costs_one_step():
    run_ranks(2, _spike)


def _beyond_float16():
    scaler = torch.amp.GradScaler("cpu", 1.0)
    ddp = hooked(Given(), compression="fp16", staleness=1, warmup_steps=1, grad_scaler=scaler)
    history = [step(ddp, large_factor=1e6 if number == 3 else 1.0) for number in range(5)]
    assert not history[3][0].isfinite().any()
    assert error(history[4]) <= BOUNDS["fp16"]


def test_grad_scaler_hears_at_once_of_a_stale_gradient_too_large_for_fp16():
    run_ranks(2, _beyond_float16)


def _collectives():
    for deterministic, expected in ((False, [6]), (True, [1] * 6)):
        ddp = hooked(Mlp(), compression="int8", plan="single", deterministic=deterministic)
        train(ddp, 2)
        ddp.zero_grad()
        with watching_all_reduces(ddp) as calls:
            loss_of(ddp, 2).backward()
        assert [call["tensors"] for call in calls] == expected
        assert bucketline.state_of(ddp).report().collectives_per_step == len(expected)


def test_a_compressed_group_is_one_collective_unless_it_must_be_deterministic():
    run_ranks(2, _collectives)
