"""`overlap_forward` against stock DDP, on either device. On a GPU only streams may wait."""

import ctypes
import functools
from unittest import mock

import pytest
import torch
from on_device import (
    assert_host_runs_ahead,
    delay,
    each_device_and_size_or_stand_in,
    gpu_only,
    run_on,
    streams_of,
)
from torch import nn

import bucketline
from bucketline import _streams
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
    backend = streams_of(device)
    with backend.stream(backend.Stream()):
        _plain(device)


def _read_from_another_stream(device):
    backend = streams_of(device)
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


def _external_stream(device):
    """It does not block on the default stream, and torch's pool does not know it."""
    if device.type != "cuda":
        return streams_of(device).Stream()
    non_blocking, handle = 1, ctypes.c_void_p()
    assert _streams._driver().cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
    return torch.cuda.ExternalStream(handle.value, device)


def _any_stream_follows_the_update(device):
    """A stream has synchronized with the step, and reads once another has taken the locks off."""
    if not _streams.is_gpu(device):
        return
    backend, side = streams_of(device), _external_stream(device)

    def run(ddp):
        weight = ddp.module.last.weight

        def read(*_):
            side.wait_stream(backend.current_stream())
            delay(device)
            weight.sum()
            with backend.stream(side):
                seen = weight.detach().clone()
            backend.current_stream().wait_stream(side)
            return seen

        return usual_loop(ddp, after_step=read, loss=functools.partial(_loss, device))

    with mock.patch.object(_streams, "make_all_wait", wraps=_streams.make_all_wait) as waits:
        _like_stock(device, run, shares=(1,))
    assert waits.call_count >= STEPS  # the stand-in's tensors would be right without it


def _beside_a_graph(device):
    """Last, since the process defers nothing afterwards."""
    if not _streams.is_gpu(device):
        return
    ddp, backend = deferring(seeded(Mlp).to(device), shares=(1,)), streams_of(device)
    usual_loop(ddp, loss=functools.partial(_loss, device))
    weight, capturing = ddp.module.last.weight, mock.patch.object(_streams, "is_capturing")
    with capturing, pytest.raises(RuntimeError, match=r"CUDA graph.*flush\(\) first"):
        weight.sum()
    bucketline.state_of(ddp).flush()
    graph, seen = backend.CUDAGraph(), torch.empty_like(weight)
    if device.type == "cuda":  # without `torch.cuda.graph`, and it allocates nothing
        with backend.stream(backend.Stream()), torch.no_grad():
            graph.capture_begin()
            seen.copy_(weight)
            graph.capture_end()
    usual_loop(ddp, loss=functools.partial(_loss, device))
    assert not pending(ddp)
    assert "a CUDA graph" in str(bucketline.state_of(ddp).report())
    if device.type == "cuda":
        graph.replay()
        assert torch.equal(seen, weight)
    bucketline.state_of(ddp).close()


@each_device_and_size_or_stand_in
def test_deferred_updates_train_like_stock_ddp(kind, world_size):
    bodies = (_plain, _on_a_side_stream, _read_from_another_stream, _scaled_and_fused)
    run_on(kind, world_size, *bodies, _any_stream_follows_the_update, _beside_a_graph)


def _runs_ahead(device):
    ddp, inputs = deferring(seeded(Mlp).to(device)), batch(0).to(device)
    optimizer = sgd(ddp.parameters())

    def step():
        ddp(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(list(ddp.parameters())[1:], 0.1)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(6):
        step()
    assert_host_runs_ahead(device, step)
    assert pending(ddp)
    bucketline.state_of(ddp).close()


@gpu_only
def test_the_host_runs_ahead_of_deferred_updates(kind):
    run_on(kind, 2, _runs_ahead, gpu_backend="nccl")
