"""What compression, staleness and overlap cost in learning, and what they gain on a slow link.

A learner keeps its hyperparameters in every run and, for one seed, its first weights and batches.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness.cluster import Cluster
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads.learners import Learner, digits, language_model, predict_weights

_EXACT, _STALE, _PREDICTING = "Exact", "Staleness", "Staleness, predicted weights"
_OPTIONS: dict[str, dict[str, Any]] = {
    _EXACT: {},
    "bf16": {"compression": "bf16"},
    "int8": {"compression": "int8"},
    _STALE: {"staleness": 1},
    "Staleness, `warmup_steps=100`": {"staleness": 1, "warmup_steps": 100},
    _PREDICTING: {"staleness": 1},
}
_TASKS = {
    "Language model": (language_model, list(_OPTIONS)),
    "Language model, a third of the rate": (partial(language_model, rate=1e-3), [_EXACT, _STALE]),
    "Digits": (digits, [_EXACT, "int8", _STALE]),
}


def _train(learner: Learner, distribute: Callable[[nn.Module], nn.Module]) -> tuple[float, float]:
    """Returns the seconds that it took, and the held-out loss."""
    ddp = distribute(learner.model)
    learner.optimizer.param_groups[0]["params"] = list(ddp.parameters())  # FSDP2 makes new ones
    dist.barrier()
    start = time.perf_counter()
    for _ in range(learner.steps):
        learner.optimizer.zero_grad()
        learner.training_loss(ddp).backward()
        learner.optimizer.step()
        learner.schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return seconds, learner.held_out_loss().item()


def _final_loss(learner: Learner, way: str) -> float:
    if way == _PREDICTING:
        predict_weights(learner)
    # A fixed plan and algorithm keep timings from changing the results.
    wrap = partial(bucketline.wrap, plan="single", algorithm="direct", **_OPTIONS[way])
    return _train(learner, wrap)[1]


def _learning_rows(seeds: int) -> list[Row]:
    rows: list[Row] = []
    for task, (make, ways) in _TASKS.items():
        losses = {way: [_final_loss(make(seed), way) for seed in range(seeds)] for way in ways}
        for way, own in losses.items():
            changes = [loss / exact - 1 for loss, exact in zip(own, losses[_EXACT], strict=True)]
            against_exact = {
                "Against exact": f"{sum(own) / sum(losses[_EXACT]) - 1:+.1%}",
                "By seed": f"{min(changes):+.1%} to {max(changes):+.1%}",
            }
            row = {"Task": task, "Way": way, "Held-out loss": f"{statistics.mean(own):.4f}"}
            rows.append(
                row | (dict.fromkeys(against_exact, "") if way == _EXACT else against_exact)
            )
    return rows


def learning(run: Run) -> None:
    rows = on_ranks(LocalRanks(2), _learning_rows, run.slow_rounds)[0]
    run.table(f"The final loss on 2 ranks, as the mean of {run.slow_rounds} seeds", rows)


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
