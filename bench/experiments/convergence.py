"""The time that training takes on a slow link."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness.cluster import Cluster
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads.learners import Learner, language_model


def _train(learner: Learner, distribute: Callable[[nn.Module], nn.Module]) -> tuple[float, float]:
    """Returns the seconds that it took, and the held-out loss."""
    ddp = distribute(learner.model)
    learner.optimizer.param_groups[0]["params"] = list(ddp.parameters())  # FSDP2 makes new ones
    dist.barrier()
    start = time.perf_counter()
    for _ in range(learner.steps):
        learner.step(ddp)
    seconds = time.perf_counter() - start
    return seconds, learner.evaluate("held-out")


def _with_torch_hook(state: object, hook: Callable[..., Any], model: nn.Module) -> nn.Module:
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(state, hook)
    return ddp


def _with_power_sgd(model: nn.Module) -> nn.Module:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=10)
    return _with_torch_hook(state, powerSGD_hook.powerSGD_hook, model)


def _fully_sharded(model: nn.Module) -> nn.Module:
    """It sends as many bytes as DDP, and also gathers during the forward pass."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


def _race_rows() -> list[Row]:
    # The model is so small that the usual buckets would leave the planner little choice.
    wrap = partial(bucketline.wrap, bucket_cap_mb=0.02, lossless=False)
    ways = {
        "Stock DDP": DistributedDataParallel,
        "DDP with buckets of 0.1 MiB": partial(DistributedDataParallel, bucket_cap_mb=0.1),
        "FSDP2": _fully_sharded,
        "Ours": wrap,
        "Ours with `overlap_forward`": partial(wrap, overlap_forward=True),
        "Ours with staleness": partial(wrap, staleness=1),
        "Ours with int8": partial(wrap, compression="int8"),
        "DDP's fp16 hook": partial(_with_torch_hook, None, default_hooks.fp16_compress_hook),
        "DDP's PowerSGD hook, rank 4": _with_power_sgd,
    }
    results = {name: _train(language_model(0), way) for name, way in ways.items()}
    return [
        {"Way": name, "Seconds": f"{seconds:.1f}", "Held-out loss": f"{loss:.4f}"}
        for name, (seconds, loss) in results.items()
    ]


def race(run: Run) -> None:
    hosts, gbit = 2, 0.3
    with Cluster(hosts, gbit) as cluster:
        rows = on_ranks(cluster, _race_rows)[0]
    run.table(f"The language model's whole training on {hosts} hosts at {gbit:g} Gbit/s", rows)
