"""Real training on 2 local ranks: what communication adds to a step."""

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.experiments.scoreboard.report import MIB, Targets, print_table

_WARM_UP_STEPS = 15


def _transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(512, 8, 1536, dropout=0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 4)


def _rank(rank: int, store: str, steps: int, results: "SimpleQueue[object]") -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    models = {
        "A hook that sends nothing": DistributedDataParallel(_transformer()),
        "Stock DDP": DistributedDataParallel(_transformer()),
        "`bucketline.wrap`": bucketline.wrap(_transformer()),
        "With `overlap_forward`": bucketline.wrap(_transformer(), overlap_forward=True),
    }
    next(iter(models.values())).register_comm_hook(None, noop_hook)
    optimizers = {name: torch.optim.SGD(model.parameters(), 1e-4) for name, model in models.items()}
    batch = torch.randn(2, 16, 512)
    seconds = torch.zeros(_WARM_UP_STEPS + steps, len(models), dtype=torch.float64)
    with bucketline.Communicator() as comm:
        for turn, step_seconds in enumerate(seconds):
            # In changing order: each finds the allocator and the caches as the last left them.
            order = random.Random(turn).sample(list(enumerate(models.items())), len(models))
            for index, (name, model) in order:
                comm.barrier()
                start = time.perf_counter()
                optimizers[name].zero_grad()
                model(batch).square().mean().backward()
                optimizers[name].step()
                step_seconds[index] = time.perf_counter() - start
        comm.all_reduce(seconds, op="max")
    if rank == 0:
        report = bucketline.state_of(models["`bucketline.wrap`"]).report()
        print(
            f"\nGroups in the plan: {len(report.groups)}. Rank 0 waits {report.exposed_ms:.1f} ms."
        )
        results.put(dict(zip(models, seconds[_WARM_UP_STEPS:].T.tolist(), strict=True)))


def training(targets: Targets, rounds: int) -> None:
    results = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/store", 8 * rounds, results), nprocs=2)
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
    *_, plain, overlapping = steps.values()
    slowdown = statistics.median(map(float.__truediv__, overlapping, plain))
    targets.at_most("A local step with `overlap_forward` / without", 1.02, slowdown)
