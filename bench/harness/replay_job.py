"""Times replayed training steps on an emulated cluster, many cases in one set of processes."""

import dataclasses
import functools
import gc
import json
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness import replay
from bench.harness.cluster import Cluster, set_own_rate
from bench.harness.trained_replay import TrainedReplay
from bucketline._planning.formats.trace_file import Layer

# DDP's buckets are final after one step, and the hook's plan after eleven.
_DDP_WARMUP, _HOOK_WARMUP = 2, 12


def _in_step_hook(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Ranks that drift apart would share the cores as no synchronous training can."""
    if bucket.is_last():
        dist.barrier()
    return noop_hook(state, bucket)


_SILENT_HOOKS = {"ddp-silent": noop_hook, "ddp-in-step": _in_step_hook}
_STOCK_HOOKS = {"ddp-fp16": fp16_compress_hook, **_SILENT_HOOKS}


@dataclass(frozen=True)
class Case:
    """`wrapper` is "bucketline", "ddp", "ddp-fp16", or one of the silent hooks."""

    layers: Sequence[Layer]
    gbit: float
    wrapper: str
    options: dict[str, Any] = field(default_factory=dict)
    steps: int = 5
    keep: Path | None = None  # a stem for rank 0's profile and timeline
    parameters: int | None = None  # it trains at least so many, with clipping and an optimizer


class Timing(NamedTuple):
    step: float  # the median, in seconds
    predicted: float | None  # by the hook, from its own profile


def measure(cluster: Cluster, cases: Sequence[Case]) -> list[Timing]:
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump([dataclasses.asdict(case) for case in cases], file)
        file.flush()
        printed = cluster.run([sys.executable, "-m", __spec__.name, file.name], capture=True)
    by_case = zip(*(json.loads(text) for text in printed), strict=True)
    timings = []
    for ranks in by_case:
        steps, predictions = zip(*ranks, strict=True)
        step = statistics.median(map(statistics.mean, zip(*steps, strict=True)))
        timings.append(Timing(step, predictions[0]))
    return timings


def _wrap(model: torch.nn.Module, case: Case) -> DistributedDataParallel:
    # The weights are equal already, and sending them would take as long as a step.
    options = {"gradient_as_bucket_view": True, "init_sync": False, **case.options}
    if case.wrapper == "bucketline":
        return bucketline.wrap(model, **options)
    ddp = DistributedDataParallel(model, **options)
    if case.wrapper != "ddp":
        ddp.register_comm_hook(None, _STOCK_HOOKS[case.wrapper])
    return ddp


def _time_steps(case: Case) -> tuple[list[float], float | None]:
    set_own_rate(case.gbit)
    is_ours, staleness = case.wrapper == "bucketline", case.options.get("staleness", 0)
    if case.parameters is not None:
        trained = TrainedReplay(case.layers, dist.get_rank(), case.parameters)
        ddp, step, check = _wrap(trained, case), trained.step, trained.check
    else:
        overhead = replay.measure_layer_overhead(tuple(layer.backward for layer in case.layers))
        model = replay.Replay(case.layers, dist.get_rank(), overhead)
        is_exact = case.wrapper != "ddp-fp16" and case.options.get("compression") is None
        ddp, step = _wrap(model, case), replay.step
        check = functools.partial(
            model.check, dist.get_world_size(), staleness, 1e-5 if is_exact else 0.1
        )
    gc.collect()
    # A pipeline takes two more steps to fill, and to reach its pace.
    for _ in range((_HOOK_WARMUP if is_ours else _DDP_WARMUP) + 2 * staleness):
        step(ddp)
    seconds, predicted = [step(ddp) for _ in range(case.steps)], None
    if is_ours:
        state = bucketline.state_of(ddp)
        if (predicted := state.report().predicted_step_ms) is not None:
            predicted /= 1e3
        if case.keep is not None and dist.get_rank() == 0:
            state.save_profile(f"{case.keep}.profile.json")
            state.save_timeline(f"{case.keep}.timeline.json")
        state.close()
    if case.wrapper not in _SILENT_HOOKS:
        check()
    return seconds, predicted


def _run_rank(path: str) -> None:
    cases = [Case(**fields) for fields in pickle.loads(Path(path).read_bytes())]
    dist.init_process_group("gloo")
    results, start = [], time.monotonic()
    for number, case in enumerate(cases, 1):
        results.append(_time_steps(case))
        if dist.get_rank() == 0:
            print(
                f"[{number}/{len(cases)}, {time.monotonic() - start:.0f} s] {case.wrapper} "
                f"{case.options}: {' '.join(f'{each * 1e3:.1f}' for each in results[-1][0])} ms",
                file=sys.stderr,
            )
    print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    _run_rank(sys.argv[1])
