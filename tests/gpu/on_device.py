"""Runs one test body on CPU tensors everywhere, and on CUDA tensors where there is a GPU.

On the stand-in the tensors are the CPU's, but Bucketline takes them for a GPU's.
"""

import functools
import itertools
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharing import sharing_environment

from bucketline import _streams
from bucketline._comm.gpu import Gpu
from cuda_build import needs_nvcc
from ordering import await_true
from python_on_stand_in import share_a_gpu
from ranks import run_ranks

_GPUS = torch.cuda.device_count()
_ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(_GPUS == 0, reason="needs a GPU")]

_ON_STAND_IN = [pytest.mark.stand_in, needs_nvcc]
_KINDS = ["cpu", pytest.param("cuda", marks=_ON_GPU)]
_SIZES = [
    ("cpu", 3),
    *(pytest.param("cuda", size, marks=_ON_GPU) for size in sorted({2, 3, max(_GPUS, 3)})),
]

each_device = pytest.mark.parametrize("kind", _KINDS)
each_device_or_stand_in = pytest.mark.parametrize(
    "kind", [*_KINDS, pytest.param("stand-in", marks=_ON_STAND_IN)]
)
gpu_only = pytest.mark.parametrize("kind", [pytest.param("cuda", marks=_ON_GPU)])
gpu_or_stand_in = pytest.mark.parametrize(
    "kind", [pytest.param("cuda", marks=_ON_GPU), pytest.param("stand-in", marks=_ON_STAND_IN)]
)
each_device_and_size = pytest.mark.parametrize(("kind", "world_size"), _SIZES)
each_device_and_size_or_stand_in = pytest.mark.parametrize(
    ("kind", "world_size"), [*_SIZES, pytest.param("stand-in", 2, marks=_ON_STAND_IN)]
)


def run_on(kind, world_size, *bodies, gpu_backend="cpu:gloo,cuda:nccl", **options):
    """Calls each `body(device)` on every rank, in one set of processes: a GPU starts slowly."""
    backend = gpu_backend if kind == "cuda" else "gloo"
    run_ranks(world_size, _main, kind, bodies, backend=backend, **options)


def _main(kind, bodies):
    device, rank = torch.device("cpu"), dist.get_rank()
    if kind == "stand-in":
        share_a_gpu()
    if kind == "cuda":
        if dist.get_world_size() > torch.cuda.device_count():
            os.environ.update(sharing_environment(rank))
        device = torch.device(kind, rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    for body in bodies:
        body(device)


def by_peers(*bodies, slots=("device slots", "host slots")):
    """Each body once for each kind of slot, with the peer transport under all its communicators."""
    return [functools.partial(_by_peers, path, body) for path in slots for body in bodies]


def _by_peers(path, body, device):
    opened, open_gpu = [], Gpu.open

    def open_with_peers(gpu, *arguments):
        gpu.transport = "peer"
        opened.append(gpu)
        return open_gpu(gpu, *arguments)

    with mock.patch.multiple(Gpu, open=open_with_peers, tries_device_slots=path == "device slots"):
        body(device)
    pairs = itertools.permutations(range(min(_GPUS, dist.get_world_size())), 2)
    if not all(itertools.starmap(torch.cuda.can_device_access_peer, pairs)):
        path = "host slots"
    assert {gpu.path for gpu in opened} == {path}, [gpu.fallback_cause for gpu in opened]


def delay(device, cycles=20_000_000):
    """Holds the current stream back, so that work which fails to wait for it runs too early."""
    if device.type == "cuda":
        torch.cuda._sleep(cycles)


def streams_of(device):
    """`torch.cuda`, or what takes its place."""
    return _streams.cuda if _streams.is_gpu(device) else torch.cpu


def assert_host_runs_ahead(device, step):
    """The device must still be asleep when the host has ended `step()`.

    A host that waits for it fails however long it sleeps, and one that is only slow does not.
    """
    for cycles in (400_000_000, 4_000_000_000, 40_000_000_000):
        delay(device, cycles)
        woken = _streams.mark(device)
        step()
        late = torch.tensor(float(woken.query()), device=device)
        dist.all_reduce(late)
        if not late.item():
            return
    raise AssertionError("the host has waited for the device")


def die_once(device, condition):
    if _streams.is_gpu(device):
        _streams.current(device).synchronize()
    await_true(condition)
    os.kill(os.getpid(), signal.SIGKILL)
