"""DDP with the hook against stock DDP, on either device."""

import functools

import torch
import torch.distributed as dist
from on_device import delay, on_each_device, run_on
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketline
from ddp.hook_harness import (
    ONE_BUCKET_EACH,
    Mlp,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    hooked,
    seeded,
    train,
)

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


def _loss(device, model, step):
    output = model(batch(step).to(device))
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
    backend = torch.get_device_module(device)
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


@on_each_device
def test_trains_like_stock_ddp(kind, world_size):
    bodies = (_plain, _on_a_side_stream, _with_sync_batch_norm, _compressed_and_stale)
    run_on(kind, world_size, *bodies)
