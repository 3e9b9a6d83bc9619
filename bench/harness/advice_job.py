"""Trains, reads the report, and then trains again with each change that the report suggests."""

import ast
import dataclasses
import gc
import json
import math
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bench.harness.cluster import Cluster
from bench.harness.tables import Row
from bench.harness.trained_replay import TrainedReplay
from bucketline._planning.formats.trace_file import Layer

# The plan is final after eleven steps, and a pipeline has reached its pace two steps later.
_WARMUP = 13
# Or glibc returns the gradients' memory after each step in some runs, and keeps it in others.
_STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}

_Step = Callable[[nn.Module], float]


@dataclasses.dataclass(frozen=True)
class Job:
    """`model` is a trace to replay, or the width and the batch size of a real perceptron."""

    model: Sequence[Layer] | tuple[int, int]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def follow_advice(cluster: Cluster, job: Job, duration: float, keep: Path | None) -> list[Row]:
    """A row for each piece of advice, or one that says that there was none.

    Each run's report, profile and timeline go into the folder `keep`.
    """
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump((job.model, job.options, duration, keep), file)
        file.flush()
        command = [sys.executable, "-m", __spec__.name, file.name]
        printed = cluster.run(command, capture=True, environment=_STEADY_MALLOC)
    return list(json.loads(printed[0]))


def _perceptron(width: int, batch: int) -> tuple[nn.Module, _Step]:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8)))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(batch, width)

    def step(wrapped: nn.Module) -> float:
        start = time.perf_counter()
        wrapped(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return model, step


def _train(job: Job, duration: float, keep: Path | None) -> tuple[float, dict[str, float]]:
    """The step in ms, and rank 0's advice."""
    if isinstance(job.model, tuple):
        model, step = _perceptron(*job.model)
    else:
        model = TrainedReplay(job.model, dist.get_rank(), 2 * len(job.model))
        step = model.step
    ddp = bucketline.wrap(model, init_sync=False, **job.options)
    gc.collect()
    last_warmup = [[step(ddp) for _ in range(_WARMUP)][-1]]
    dist.broadcast_object_list(last_warmup)
    seconds = [step(ddp) for _ in range(math.ceil(duration / last_warmup[0]))]
    state = bucketline.state_of(ddp)
    state.close()
    result = [(statistics.median(seconds) * 1e3, {})]
    if dist.get_rank() == 0:
        if keep:
            _save(state, keep / ",".join(["run", *(f"{k}={v}" for k, v in job.options.items())]))
        result = [(result[0][0], dict(state.report().step_ms_with))]
    dist.broadcast_object_list(result)
    return result[0]


def _save(state: bucketline.HookState, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.txt").write_text(f"{state.report()}\n")
    state.save_profile(folder / "profile.json")
    state.save_timeline(folder / "timeline.json")


def _options_in(arguments: str) -> dict[str, Any]:
    pairs = (each.split("=") for each in arguments.split(", "))
    return {name: ast.literal_eval(value) for name, value in pairs}


def _run_rank(path: str) -> None:
    model, options, duration, keep = pickle.loads(Path(path).read_bytes())
    dist.init_process_group("gloo")
    before, advice = _train(Job(model, options), duration, keep)
    rows: list[Row] = []
    for arguments, predicted in advice.items():
        after, _ = _train(Job(model, options | _options_in(arguments)), duration, keep)
        times = {"before": before, "predicted": predicted, "after": after}
        rows.append({"advice": arguments, **times})
    print(json.dumps(rows or [{"advice": "", "before": before}]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    _run_rank(sys.argv[1])
