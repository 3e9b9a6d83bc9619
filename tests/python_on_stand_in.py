"""Runs Communicator and the real bindings on the stand-in, with threads as ranks.

CPU tensors pass for CUDA ones. The stand-in's memory is the host's, so only what torch says of
their device and stream, and its NVTX ranges, have to be replaced.

As a script, it runs another script, or with -m a module, as one of the ranks that share a GPU.
"""

import collections
import concurrent.futures
import ctypes
import importlib.util
import itertools
import runpy
import sys

import torch
import torch.distributed as dist

import bucketline
import stand_in_streams
from bucketline import _streams
from bucketline._microbenchmark import gpu_paths
from bucketline._microbenchmark.job import group_over
from cuda_build import PROGRAMS, built
from ordering import warn_of_waits_after
from ranks import run_ranks
from stand_in_streams import controls

_STORE = dist.HashStore()
_NUMBERS = collections.defaultdict(itertools.count)
NVTX_RANGES = []  # those that any rank has opened


def _disguise_tensors():
    capsule, python = torch.Tensor.__dlpack_c_exchange_api__, ctypes.pythonapi
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    controls().stand_in_disguise_tensors.restype = ctypes.c_void_p
    real = python.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dlpack_exchange_api")
    disguising = controls().stand_in_disguise_tensors(ctypes.c_void_p(real))
    python.PyCapsule_SetPointer(ctypes.py_object(capsule), ctypes.c_void_p(disguising))


def load_stand_in():
    """Call it before the process has made any collective."""
    path = built(PROGRAMS, "_cuda*.so")
    spec = importlib.util.spec_from_file_location("bucketline._cuda", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    _disguise_tensors()
    torch.cuda.mem_get_info = lambda _: (80 << 30, 80 << 30)
    torch.cuda.nvtx.range_push = NVTX_RANGES.append
    torch.cuda.nvtx.range_pop = lambda: None
    _streams.cuda, _streams._GPU = stand_in_streams, "cpu"
    _streams._driver = stand_in_streams.Driver


def keep_stream_order():
    """Torch's work on CPU tensors runs at once, so the host must wait wherever the stream does."""
    controls().stand_in_let_host_follow_streams(1)


def let_host_run_ahead():
    """Results are then garbage, and no tensor of a call may be freed until the device is done."""
    controls().stand_in_let_host_follow_streams(0)


def share_a_gpu(*bodies):
    """For ranks that are processes. All have GPU 0, and none can open another's IPC handles.

    So they choose the peer transport, and fall back to host slots, which they really share.
    """
    load_stand_in()
    keep_stream_order()
    gpu_paths.own_gpu = lambda: torch.device("cpu")
    for body in bodies:
        body()


def _run_threads(world_size, body, warn_after, options):
    load_stand_in()
    warn_of_waits_after(warn_after)

    def run(rank):
        group = group_over(_STORE, "threads", rank, world_size)
        with bucketline.Communicator(group, timeout=30, **options) as comm:
            controls().stand_in_use_device(rank)
            return body(comm)

    with concurrent.futures.ThreadPoolExecutor(world_size) as pool:
        others = [pool.submit(run, rank) for rank in range(1, world_size)]
        # On the main thread, which is where signals arrive.
        return [run(0), *(other.result() for other in others)]


def group_of(comm):
    """A process group with Gloo, as DDP needs, for ranks that are threads. All call it together."""
    group = group_over(_STORE, f"ddp{next(_NUMBERS[comm.rank])}", comm.rank, comm.world_size)
    gloo = dist.ProcessGroupGloo(group.get_group_store(), comm.rank, comm.world_size)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return group


def run_on_stand_in(world_size, body, warn_after=60, **options):
    """Returns what `body(comm)` returned on each rank, in a process of its own."""
    return run_ranks(1, _run_threads, world_size, body, warn_after, options)[0]


if __name__ == "__main__":
    share_a_gpu()
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
