"""Records a pretrained model, asks `bucketline simulate`, and measures the promised gain."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness.cluster import PAYLOAD_SHARE, Cluster
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads.pretrained import MINILM, FineTuning, Pretrained

_HOSTS, _GBIT = 2, 1
_BATCHES = (1, 4)
MODELS = (
    Pretrained(MINILM.repository, batch=4),
    Pretrained("microsoft/resnet-50", batch=2, takes_images=True),
    Pretrained("distilbert/distilbert-base-uncased", batch=2),
)
_DDP_WARMUP, _HOOK_WARMUP = 2, 10


def _simulated(model: FineTuning) -> list[list[float]]:
    """For each number of batches, the step in ms of stock DDP and of `wrap`."""
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "layers.csv")
        bucketline.record_trace(model, lambda: model.step(model), trace)
        for batches in _BATCHES:
            flags = f"--ranks {_HOSTS} --gbit {_GBIT * PAYLOAD_SHARE} --accumulate {batches} --json"
            command = [sys.executable, "-m", "bucketline", "simulate", trace, *flags.split()]
            steps = json.loads(subprocess.check_output(command))["step_ms"]
            answers.append([steps["ddp"], steps["auto"]])
    return answers


def _step_ms(model: FineTuning, ddp: DistributedDataParallel, batches: int) -> float:
    def last_loss() -> torch.Tensor:
        for _ in range(batches - 1):
            with ddp.no_sync():
                ddp().backward()
        return ddp()

    return 1e3 * model.step(last_loss)


def _compare(make: Callable[[int], FineTuning], turns: int) -> list[Row]:
    """The machine's speed drifts, so recording and both ways of training take turns."""
    alone, stock, ours = (make(dist.get_rank()) for _ in range(3))
    ways = [
        (stock, DistributedDataParallel(stock, init_sync=False)),
        (ours, bucketline.wrap(ours, init_sync=False)),
    ]
    for way, steps in zip(ways, (_DDP_WARMUP, _HOOK_WARMUP), strict=True):
        for _ in range(steps):
            _step_ms(*way, 1)
    samples = []
    for _ in range(turns):
        predicted = _simulated(alone)
        dist.barrier()
        samples.append([predicted, [[_step_ms(*way, n) for way in ways] for n in _BATCHES]])
    ms = torch.tensor(samples)  # by turn, predicted or measured, batches, and way
    dist.all_reduce(ms)
    medians = ms.div(dist.get_world_size()).quantile(0.5, dim=0).tolist()
    return [
        {
            "Batches": batches,
            "DDP, predicted": predicted[0],
            "DDP": measured[0],
            "Ours, predicted": predicted[1],
            "Ours": measured[1],
            "Gain, predicted": predicted[0] / predicted[1],
            "Gain": measured[0] / measured[1],
        }
        for batches, predicted, measured in zip(_BATCHES, *medians, strict=True)
    ]


def from_a_trace(run: Run) -> None:
    rows: list[Row] = []
    for model in MODELS:
        with Cluster(_HOSTS, _GBIT) as cluster:
            own = on_ranks(cluster, _compare, model.fetched(), run.slow_rounds)[0]
        rows += [{"Model": model.name, **row} for row in own]
    run.table(f"A step on {_HOSTS} hosts at {_GBIT} Gbit/s in ms, and the gain over DDP", rows)
    errors = (abs(float(row["Gain, predicted"]) / float(row["Gain"]) - 1) for row in rows)
    run.at_most("Error of the predicted gain, worst case, in %", 10, 100 * max(errors))
