"""Real training on 2 local ranks: what communication adds to a step."""

import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.scoreboard.report import MIB, Targets, print_table

_WARM_UP_STEPS = 15


def _transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(512, 8, 1536, dropout=0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 4)


def _send_nothing(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _rank(rank: int, store: str, steps: int, results: "SimpleQueue[object]") -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    models = {
        "A hook that sends nothing": DistributedDataParallel(_transformer()),
        "Stock DDP": DistributedDataParallel(_transformer()),
        "`bucketline.wrap`": bucketline.wrap(_transformer()),
    }
    next(iter(models.values())).register_comm_hook(None, _send_nothing)
    optimizers = {name: torch.optim.SGD(model.parameters(), 1e-4) for name, model in models.items()}
    batch = torch.randn(2, 16, 512)
    seconds = torch.zeros(_WARM_UP_STEPS + steps, len(models), dtype=torch.float64)
    with bucketline.Communicator() as comm:
        for step_seconds in seconds:
            for index, (name, model) in enumerate(models.items()):
                comm.barrier()
                start = time.perf_counter()
                optimizers[name].zero_grad()
                model(batch).square().mean().backward()
                optimizers[name].step()
                step_seconds[index] = time.perf_counter() - start
        comm.all_reduce(seconds, op="max")
    if rank == 0:
        results.put(dict(zip(models, seconds[_WARM_UP_STEPS:].T.tolist(), strict=True)))


def training(targets: Targets, rounds: int) -> None:
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/store", 4 * rounds, results), nprocs=2)
    steps = results.get()
    silent = next(iter(steps.values()))
    # Each step is set against the silent one of the same turn.
    overheads = [statistics.median(map(float.__sub__, own, silent)) for own in steps.values()]
    megabytes = sum(parameter.nbytes for parameter in _transformer().parameters()) / MIB
    print_table(
        f"A transformer with {megabytes:.0f} MiB of gradients on 2 local ranks, ms",
        ["", "Step", "Communication overhead"],
        (
            [name, f"{statistics.median(own) * 1e3:.1f}", f"{overhead * 1e3:.1f}"]
            for (name, own), overhead in zip(steps.items(), overheads, strict=True)
        ),
    )
    targets.at_most("Our overhead in training / stock DDP's", 0.333, overheads[2] / overheads[1])
