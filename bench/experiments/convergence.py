"""What compression, staleness and overlap cost in learning, and what they gain on a slow link.

    torchrun --standalone --nproc-per-node 4 -m bench.experiments.convergence quality lm
    torchrun --standalone --nproc-per-node 4 -m bench.experiments.convergence quality digits
    python -m bench.harness.cluster --ranks 4 --gbit 0.1 -- \\
        python -m bench.experiments.convergence race --plot convergence.png

A learner keeps its hyperparameters in every run and, for one seed, its first weights and batches.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness.tables import Row, print_table
from bench.workloads.learners import LEARNERS, Learner, language_model, predict_weights
from examples.train_lm import positive, say

# Held-out figures, with the seconds of training that led to them.
Curve = list[dict[str, float]]

_PREDICTING = "stale, predicted weights"
_OPTIONS: dict[str, dict[str, Any]] = {
    "exact": {},
    "fp16": {"compression": "fp16"},
    "bf16": {"compression": "bf16"},
    "int8": {"compression": "int8"},
    "stale": {"staleness": 1},
    "stale, int8": {"staleness": 1, "compression": "int8"},
    "stale after 100 steps": {"staleness": 1, "warmup_steps": 100},
    _PREDICTING: {"staleness": 1},
}


def _train(
    learner: Learner, distribute: Callable[[nn.Module], nn.Module], points: int = 1
) -> Curve:
    ddp, curve, seconds = distribute(learner.model), [], 0.0
    learner.optimizer.param_groups[0]["params"] = list(ddp.parameters())  # FSDP2 makes new ones
    for point in range(points):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(learner.steps * point // points, learner.steps * (point + 1) // points):
            learner.optimizer.zero_grad()
            learner.training_loss(ddp).backward()
            learner.optimizer.step()
            learner.schedule.step()
        seconds += time.perf_counter() - start
        with torch.no_grad():
            curve.append({"seconds": seconds, **learner.evaluate()})
    return curve


def _quality(arguments: argparse.Namespace) -> None:
    path, seeds = arguments.results, range(arguments.seeds)
    ways = dict.fromkeys(["exact", *arguments.ways])
    done = json.loads(path.read_text()) if path and path.exists() else {}

    def key(name: str, seed: int) -> str:
        return f"{arguments.learner}, {dist.get_world_size()} ranks, {name}, seed {seed}"

    missing = [(name, seed) for seed in seeds for name in ways if key(name, seed) not in done]
    for name, seed in missing:
        # A fixed plan and algorithm keep timings from changing the results.
        wrap = functools.partial(
            bucketline.wrap, plan="single", algorithm="direct", **_OPTIONS[name]
        )
        learner = LEARNERS[arguments.learner](seed)
        if name == _PREDICTING:
            predict_weights(learner)
        done[key(name, seed)] = last = _train(learner, wrap)[-1]
        say(f"{key(name, seed)}: held-out loss {last['loss']:.4f}")
        if path and dist.get_rank() == 0:
            path.write_text(json.dumps(done, indent=1))
    if dist.get_rank() == 0:
        runs = {name: [done[key(name, seed)] for seed in seeds] for name in ways}
        print_table([_quality_row(name, each, runs["exact"]) for name, each in runs.items()])


def _quality_row(name: str, runs: Curve, exact: Curve) -> Row:
    loss, exact_loss = (statistics.mean(run["loss"] for run in each) for each in (runs, exact))
    changes = [run["loss"] / base["loss"] - 1 for run, base in zip(runs, exact, strict=True)]
    row: Row = {
        "way": name,
        "held-out loss": f"{loss:.4f}",
        "against exact": f"{loss / exact_loss - 1:+.2%}",
        "by seed": f"{min(changes):+.2%} to {max(changes):+.2%}",
    }
    if "accuracy" in runs[0]:
        row["accuracy"] = f"{statistics.mean(run['accuracy'] for run in runs):.2%}"
    return row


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


# The model is so small that the usual buckets would leave the planner little choice.
_wrap_finely = functools.partial(bucketline.wrap, bucket_cap_mb=0.02)
_RACES: dict[str, dict[str, Callable[[nn.Module], nn.Module]]] = {
    "compression": {
        "stock DDP": DistributedDataParallel,
        "DDP, fp16 hook": functools.partial(
            _with_torch_hook, None, default_hooks.fp16_compress_hook
        ),
        "DDP, PowerSGD of rank 4": _with_power_sgd,
        "Bucketline, int8": functools.partial(bucketline.wrap, **_OPTIONS["int8"]),
        "Bucketline, stale, int8": functools.partial(bucketline.wrap, **_OPTIONS["stale, int8"]),
    },
    "overlap": {
        "stock DDP": DistributedDataParallel,
        "DDP, small buckets": functools.partial(DistributedDataParallel, bucket_cap_mb=0.1),
        "FSDP2": _fully_sharded,
        "Bucketline": _wrap_finely,
        "Bucketline, overlap_forward": functools.partial(_wrap_finely, overlap_forward=True),
        "Bucketline, stale": functools.partial(_wrap_finely, staleness=1),
    },
}


def _race(arguments: argparse.Namespace) -> None:
    ways = _RACES[arguments.field]
    curves = {name: _train(language_model(0), way, points=20) for name, way in ways.items()}
    if dist.get_rank() == 0:
        print_table([{"way": name, **curve[-1]} for name, curve in curves.items()])
        if arguments.plot:
            _plot(curves, arguments.plot)


def _plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        style = "-" if name.startswith("Bucketline") else "--"
        axes.plot(
            *zip(*((each["seconds"], each["loss"]) for each in curve), strict=True),
            style,
            label=name,
        )
    axes.set(xlabel="seconds of training", ylabel="held-out loss", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    quality = commands.add_parser("quality", help="the final held-out loss of each way")
    quality.add_argument("learner", choices=LEARNERS)
    quality.add_argument("--ways", nargs="+", choices=_OPTIONS, default=_OPTIONS, metavar="WAY")
    quality.add_argument("--seeds", type=positive, default=3)
    quality.add_argument("--results", type=Path, metavar="JSON", help="keeps runs, to resume from")
    quality.set_defaults(run=_quality)
    race = commands.add_parser("race", help="the language model's loss against the clock")
    race.add_argument("field", choices=_RACES, nargs="?", default="compression")
    race.add_argument("--plot", type=Path, metavar="FILE")
    race.set_defaults(run=_race)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    arguments.run(arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
