"""DDP with the hook against stock DDP, on either device."""

import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from on_device import (
    assert_host_runs_ahead,
    delay,
    each_device,
    each_device_and_size_or_stand_in,
    each_device_or_stand_in,
    gpu_only,
    run_on,
    streams_of,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketline
from hook.harness import (
    ONE_BUCKET_EACH,
    Mlp,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    hooked,
    seeded,
    sgd,
    train,
)
from hook.references import Given, assert_delayed, delayed, error, step

# Enough for the hook to profile, probe the network and switch to its plan.
STEPS = 14


class _SharedCentring(nn.Module):
    """SyncBatchNorm refuses CPU tensors. This also uses the process group during backward."""

    def forward(self, x):
        return x - _Mean.apply(x.mean(0))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        total = x.clone()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    backward = forward


def _normalised(device):
    def norm():
        return nn.SyncBatchNorm(16) if device.type == "cuda" else _SharedCentring()

    hidden = [nn.Linear(8, 16), norm(), nn.Tanh(), nn.Linear(16, 16), norm(), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(16, 4))


def _loss(device, model, number, rank=None):
    output = model(batch(number, rank).to(device))
    output.register_hook(lambda _: delay(device))
    return output.square().mean()


def _train_both(device, make_model, **options):
    """The gradients of every step and the final weights: with the hook, then with stock DDP."""
    run = functools.partial(train, steps=STEPS, loss=functools.partial(_loss, device))
    stock = DistributedDataParallel(seeded(make_model).to(device), bucket_cap_mb=ONE_BUCKET_EACH)
    expected = run(stock)
    model = hooked(seeded(make_model).to(device), **options)
    actual = run(model)
    assert bucketline.state_of(model).report().steps == STEPS
    bucketline.state_of(model).close()
    assert_same_on_all_ranks([weight.cpu() for weight in actual[-1]])
    return actual, expected


def _plain(device):
    assert_close(*_train_both(device, Mlp))


def _on_a_side_stream(device):
    backend = streams_of(device)
    with backend.stream(backend.Stream()):
        assert_close(*_train_both(device, Mlp, plan="wfbp", algorithm="ring"))


def _with_sync_batch_norm(device):
    actual, expected = _train_both(device, lambda: _normalised(device), plan="wfbp")
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def _compressed_and_stale(device):
    options = {"plan": "wfbp", "compression": "int8", "staleness": 1, "warmup_steps": STEPS - 1}
    actual, expected = _train_both(device, Mlp, **options)
    torch.testing.assert_close(actual[:-2], expected[:-2], rtol=0, atol=0.01)
    assert not torch.equal(actual[0][0], expected[0][0]), "nothing was compressed"
    assert not any(gradient.any() for gradient in actual[-2]), "the pipeline did not fill"


def _stale(device):
    loss = functools.partial(_loss, device)
    actual = train(hooked(seeded(Mlp).to(device), staleness=1, warmup_steps=3), STEPS, loss)
    assert_delayed(actual, delayed(lambda: Mlp().to(device), STEPS, 3, loss), 3)


def _an_overflow_leaves_no_trace(device):
    for codec, rounding, staleness in [
        ("int8", 1 / 254, 0),
        ("int8", 1 / 254, 1),
        ("int4", 0.104, 0),
    ]:
        ddp = hooked(Given().to(device), compression=codec, staleness=staleness, warmup_steps=1)
        factor = math.inf if dist.get_rank() == 1 else 1.0
        history = [step(ddp, 1e30, factor) if number == 3 else step(ddp) for number in range(8)]
        assert not history[3 + staleness][0].isfinite().any()
        assert all(error(each) <= 4 * rounding for each in history[4 + staleness :])


@each_device_and_size_or_stand_in
def test_trains_like_stock_ddp(kind, world_size):
    run_on(kind, world_size, _plain, _on_a_side_stream, _with_sync_batch_norm)


@each_device_or_stand_in
def test_compression_and_staleness(kind):
    run_on(kind, 2, _compressed_and_stale, _stale, _an_overflow_leaves_no_trace)


def _compiled(device):
    def run(ddp):
        model = torch.compile(ddp, backend="inductor" if device.type == "cuda" else "aot_eager")
        return train(model, STEPS, functools.partial(_loss, device))

    stock = DistributedDataParallel(seeded(Mlp).to(device))
    assert_close(run(hooked(seeded(Mlp).to(device))), run(stock))


@each_device
def test_under_torch_compile(kind):
    run_on(kind, 2, _compiled)


def _runs_ahead(device):
    inputs = batch(0).to(device)
    for options in ({}, {"compression": "int8"}, {"compression": "int8", "staleness": 1}):
        ddp = hooked(seeded(Mlp).to(device), plan="single", warmup_steps=2, **options)
        optimizer = sgd(ddp)

        def take_step(ddp=ddp, optimizer=optimizer):
            optimizer.zero_grad()
            ddp(inputs).square().mean().backward()
            optimizer.step()

        # The hook reads its timings at step 5, and compares them from step 15 on.
        for number in range(20):
            assert_host_runs_ahead(device, take_step) if number >= STEPS else take_step()
        bucketline.state_of(ddp).close()


@gpu_only
def test_with_only_nccl_the_host_runs_ahead_of_the_device(kind):
    run_on(kind, 2, _runs_ahead, gpu_backend="nccl")


def _lanes(has_launched, device):
    if has_launched:
        dist.all_reduce(torch.ones(1, device=device))
    ddp = hooked(seeded(Mlp).to(device), lanes=2, plan="asc-wfbp")
    is_bound = "NCCL_LAUNCH_ORDER_IMPLICIT" in os.environ
    assert not (is_bound and has_launched)
    train(ddp, STEPS, functools.partial(_loss, device))
    assert_same_on_all_ranks([weight.cpu() for weight in ddp.parameters()])


@gpu_only
@pytest.mark.parametrize("has_launched", [False, True])
def test_two_lanes_unless_nccl_has_already_launched(kind, has_launched):
    run_on(kind, 2, functools.partial(_lanes, has_launched))
