"""Runs one test body on CPU tensors everywhere, and on CUDA tensors where there is a GPU."""

import functools
import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bucketline._comm.gpu import Gpu
from ranks import run_ranks

_GPUS = torch.cuda.device_count()
_ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(_GPUS == 0, reason="needs a GPU")]

each_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=_ON_GPU)])
gpu_only = pytest.mark.parametrize("kind", [pytest.param("cuda", marks=_ON_GPU)])
each_device_and_size = pytest.mark.parametrize(
    ("kind", "world_size"),
    [
        ("cpu", 3),
        *(pytest.param("cuda", size, marks=_ON_GPU) for size in sorted({2, 3, max(_GPUS, 3)})),
    ],
)


def sharing_environment(rank):
    """NCCL lets ranks share a GPU only if they seem to be on different hosts."""
    return {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_RANK": str(rank),
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
    }


def run_on(kind, world_size, *bodies, gpu_backend="cpu:gloo,cuda:nccl", **options):
    """Calls each `body(device)` on every rank, in one set of processes: a GPU starts slowly."""
    backend = gpu_backend if kind == "cuda" else "gloo"
    run_ranks(world_size, _main, kind, bodies, backend=backend, **options)


def _main(kind, bodies):
    device, rank = torch.device(kind), dist.get_rank()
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
    assert {gpu.path for gpu in opened} == {path}, [gpu.setbacks for gpu in opened]


def delay(device, cycles=20_000_000):
    """Holds the current stream back, so that work which fails to wait for it runs too early."""
    if device.type == "cuda":
        torch.cuda._sleep(cycles)


def die_slowly(device):
    """Leaves the other ranks the time to queue a whole step."""
    torch.get_device_module(device).synchronize()
    time.sleep(1.5 if device.type == "cuda" else 0)
    os.kill(os.getpid(), signal.SIGKILL)
