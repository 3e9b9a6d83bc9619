"""`overlap_forward` against stock DDP, on either device. On a GPU only streams may wait."""

import functools

import torch
from on_device import delay, each_device_and_size, gpu_only, run_on
from torch import nn

import bucketline
from hook.deferring import STEPS, deferring, like_stock, pending, sgd, usual_loop
from hook.harness import Mlp, batch, seeded


def _loss(device, model, step):
    """The device lags behind the host, so whatever fails to wait for a stream runs too early."""
    output = model(batch(step).to(device))
    output.register_hook(lambda _: delay(device))
    return output.float().square().mean()


def _like_stock(device, run, **options):
    like_stock(run, lambda: Mlp(64).to(device), **options)


def _plain(device):
    _like_stock(device, functools.partial(usual_loop, loss=functools.partial(_loss, device)))


def _on_a_side_stream(device):
    backend = torch.get_device_module(device)
    with backend.stream(backend.Stream()):
        _plain(device)


def _read_from_another_stream(device):
    backend = torch.get_device_module(device)
    side = backend.Stream()

    def run(ddp):
        def read(step, _):
            side.wait_stream(backend.current_stream())
            with backend.stream(side):
                seen = ddp.module.last.weight.detach().clone() if step % 3 == 0 else None
            backend.current_stream().wait_stream(side)
            return seen

        return usual_loop(ddp, after_step=read, loss=functools.partial(_loss, device))

    _like_stock(device, run, shares=(1,), deferred_steps=8)


def _scaled_and_fused(device):
    def run(ddp):
        optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.01, eps=1e-4, fused=True)
        scaler = torch.amp.GradScaler(device.type, growth_interval=3)
        for step in range(STEPS):
            scaler.scale(_loss(device, ddp, step) * (torch.inf if step == 7 else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    _like_stock(device, run)


@each_device_and_size
def test_deferred_updates_train_like_stock_ddp(kind, world_size):
    bodies = (_plain, _on_a_side_stream, _read_from_another_stream, _scaled_and_fused)
    run_on(kind, world_size, *bodies)


def _runs_ahead(device):
    """The device is still asleep when the host has ended the step."""
    ddp, inputs = deferring(seeded(Mlp).to(device)), batch(0).to(device)
    optimizer, waited = sgd(ddp.parameters()), []
    for step in range(10):
        delay(device, 400_000_000 if step >= 6 else 0)
        (woken := torch.cuda.Event()).record()
        ddp(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        waited.append(woken.query())
    assert pending(ddp)
    assert not any(waited[6:]), waited
    bucketline.state_of(ddp).close()


@gpu_only
def test_the_host_runs_ahead_of_deferred_updates(kind):
    run_on(kind, 2, _runs_ahead, gpu_backend="nccl")
