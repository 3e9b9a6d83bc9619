"""One rank of the benchmark of the peer transport, beside Gloo and NCCL on the same tensors.

Rank 0 prints a line of JSON for each measurement at once, so that a hang loses only the rest.
"""

import argparse
import concurrent.futures
import json
import math
import threading
import time
from functools import partial

import torch
import torch.distributed as dist

from bucketline import Communicator
from bucketline._comm.gpu import Gpu
from bucketline._microbenchmark import gpu_paths
from bucketline._microbenchmark.case import Buffers, Case
from bucketline._microbenchmark.contenders import bucketline_call, torch_call
from bucketline._microbenchmark.timing import seconds_per_call

_SECONDS_ALONE = 0.2


def say(**figures):
    if dist.get_rank() == 0:
        print(json.dumps(figures), flush=True)


class MatrixProducts:
    """Multiplies on a stream and a thread of its own, as a backward pass would."""

    def __init__(self, device, nbytes):
        side = math.isqrt(nbytes // 2)
        self._matrix = torch.randn(side, side, dtype=torch.float16, device=device)
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._backend.synchronize()
        # Loading cuBLAS waits for the device, which must not happen beside a collective.
        self.beside(lambda: None)

    def beside(self, action):
        """Returns the seconds that a product takes while `action()` runs, and what that returns."""
        stop = threading.Event()
        products = self._thread.submit(self._multiply_until, stop)
        try:
            result = action()
        finally:
            stop.set()
        return products.result(), result

    def _multiply_until(self, stop):
        count, start = 0, time.perf_counter()
        with self._backend.stream(self._stream):
            while count == 0 or not stop.is_set():
                for _ in range(4):
                    self._matrix @ self._matrix
                    count += 1
                await_stream(self._matrix.device)
        return (time.perf_counter() - start) / count


def await_stream(device):
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Bench:
    def __init__(self, host, device, sizes, shared):
        self._host, self._device, self._sizes = host, device, sizes
        self._time = partial(seconds_per_call, host, warmup=1, finish=partial(await_stream, device))
        # Processes take turns on a GPU that they share, so one rank's products are enough.
        self._products = None if shared and host.rank else MatrixProducts(device, max(sizes))

    def measure(self, name, make_call):
        for collective, op, root in (("broadcast", None, 0), ("all_reduce", "sum", None)):
            for size in self._sizes:
                ranks = (self._host.rank, self._host.world_size)
                case = Case(collective, size // 4, torch.float32, op, root, None, *ranks)
                buffers = Buffers(case, self._device)
                call = make_call(case, buffers)
                call()
                if wrong := buffers.count_wrong():
                    raise ValueError(f"{name} got {wrong} elements wrong in {case}")
                say(way=name, collective=collective, size=size, seconds=self._time(call))
        self._measure_slowdown(name, call)

    def _measure_slowdown(self, name, call):
        if self._products is None:
            self._time(call)
            return
        alone, _ = self._products.beside(partial(time.sleep, _SECONDS_ALONE))
        beside, seconds = self._products.beside(partial(self._time, call))
        say(way=name, product_alone=alone, product_beside=beside, all_reduce_beside=seconds)


def copy_rate(target, source):
    """In bytes a second."""
    rates = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(4):
            target.copy_(source, non_blocking=True)
        for device in (source.device, target.device):
            await_stream(device)
        rates.append(4 * source.nbytes / (time.perf_counter() - start))
    return max(rates)


def copy_rates(device, nbytes, shared):
    own = torch.empty(nbytes, dtype=torch.uint8, device=device)
    pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return {
        "pinned_rate": min(copy_rate(pinned, own), copy_rate(own, pinned)),
        "peer_rate": None if shared else copy_rate(torch.empty_like(own, device="cuda:1"), own),
    }


def our_call(comm, case, buffers):
    algorithm = "chain" if case.collective == "broadcast" else "auto"
    return bucketline_call(comm, case, buffers, algorithm, lane=0)


def run(device, sizes):
    """The default process group must be Gloo's."""
    shared = dist.get_world_size() > torch.cuda.device_count()
    with Communicator(timeout=30) as host:
        if host.rank == 0:
            say(ranks=host.world_size, shared=shared, **copy_rates(device, max(sizes), shared))
        bench = Bench(host, device, sizes, shared)
        for slots in ("device slots", "host slots"):
            Gpu.tries_device_slots = slots == "device slots"
            with Communicator(gpu_transport="peer", timeout=30) as comm:
                gpu = gpu_paths.connect(comm, device)
                if gpu.path == slots:
                    bench.measure(slots, partial(our_call, comm))
                else:
                    say(way=slots, problem=gpu.fallback_cause)
        bench.measure("Gloo", torch_call)
        if device.type == "cuda":
            nccl = dist.new_group(backend="nccl")
            bench.measure("NCCL", lambda *case: partial(torch_call(*case), group=nccl))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mebibytes", type=int, nargs="+", help="the sizes, rising")
    dist.init_process_group("gloo")
    run(gpu_paths.own_gpu(), [size << 20 for size in parser.parse_args().mebibytes])
    dist.destroy_process_group()
