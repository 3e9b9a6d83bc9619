"""Training steps with the hook, against stock DDP, tuned DDP and the simulator."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.harness.cluster import Cluster
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run, cores
from bench.harness.tables import MIB, Row
from bench.harness.training_job import STOCK, TUNED, Job, Timing, Trainee, Way, measure, ours
from bench.workloads.real_models import Transformer
from bench.workloads.scenarios import (
    RANKS,
    RESNET,
    SHIPPED_TRACES,
    TRANSFORMER,
    Scenario,
    fit,
    scaled,
)
from bucketline import HookState, comm_hook
from bucketline._hook.wrapping import FINE_BUCKET_CAP_MB

_MAX_COMPUTE = 0.2
_OURS, _OVERLAP, _SILENT = "Ours", "With `overlap_forward`", "Sending nothing"
_REAL_MODELS = {
    "40 MiB in 48 parameters": partial(Transformer, width=512, layers=4),
    "8 MiB in 600 parameters": partial(Transformer, width=64, layers=50),
}

Timings = dict[str, Timing]


def _fit(path: Path, ratio: float, max_gbit: float) -> Scenario:
    """The user's own traces keep their pace."""
    return fit(path, ratio, _MAX_COMPUTE if path in SHIPPED_TRACES else math.inf, max_gbit)


def _replay_columns(scenario: Scenario) -> Row:
    return {
        "Trace": scenario.name,
        "MiB": f"{scenario.bytes / MIB:.1f}",
        "Wire / compute": f"{scenario.wire / scenario.compute:.2g}",
    }


def _against_ddp(timings: Timings) -> Row:
    return {
        STOCK: timings[STOCK].step,
        TUNED: timings[TUNED].step,
        "Its buckets, MiB": f"{timings[TUNED].bucket_cap_mb or 25:g}",
        _OURS: timings[_OURS].step,
        "Ours / tuned": timings[_OURS].step / timings[TUNED].step,
    }


def _processor_columns(timings: Timings) -> Row:
    return {
        "Processor, tuned": timings[TUNED].processor,
        "Processor, ours": timings[_OURS].processor,
    }


def _hold_to_tuned_ddp(run: Run, rows: Sequence[Row]) -> None:
    run.at_most("Ours / tuned DDP, worst case", 1.01, max(row["Ours / tuned"] for row in rows))


def _hold_overlap_to_plain_hook(run: Run, results: Sequence[Timings]) -> None:
    worst = max(timings[_OVERLAP].step / timings[_OURS].step for timings in results)
    run.at_most("With `overlap_forward` / without, worst case", 1.02, worst)


def on_one_host(run: Run) -> None:
    ways = {
        _SILENT: Way("silent"),
        STOCK: Way(),
        _OURS: ours(),
        _OVERLAP: ours(overlap_forward=True),
    }
    turns = run.rounds
    results = measure(LocalRanks(2), [Job(make, ways, turns) for make in _REAL_MODELS.values()])
    rows = [
        {"Gradients": name, _SILENT: timings[_SILENT].step}
        | _against_ddp(timings)
        | _processor_columns(timings)
        for name, timings in zip(_REAL_MODELS, results, strict=True)
    ]
    run.table("A transformer's step on 2 local ranks, in ms", rows)
    name, make = list(_REAL_MODELS.items())[-1]
    buckets, seconds = on_ranks(LocalRanks(2), _time_in_hook, make, 3 * turns)[0]
    run.say(f"With {name}, the hook takes {seconds * 1e6:.0f} µs for each of {buckets} buckets.")
    _hold_to_tuned_ddp(run, rows)
    _hold_overlap_to_plain_hook(run, results)


def _time_in_hook(make: Callable[[int], Trainee], steps: int) -> tuple[int, float]:
    """The buckets of a step, and the mean time of a call in the median step."""
    calls: list[list[float]] = []

    def timed(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        start = time.perf_counter()
        future = comm_hook(state, bucket)
        calls[-1].append(time.perf_counter() - start)
        return future

    model = make(dist.get_rank())
    ddp = DistributedDataParallel(model, bucket_cap_mb=FINE_BUCKET_CAP_MB)
    ddp.register_comm_hook(HookState(), timed)
    for _ in range(steps):
        calls.append([])
        model.step(ddp)
    return len(calls[-1]), statistics.median(map(statistics.mean, calls))


def on_a_network(run: Run) -> None:
    scenarios = [_fit(path, ratio, 1) for path in run.traces for ratio in (0.5, 2)]
    with Cluster(RANKS) as cluster:
        jobs = [each.replayed({_OURS: ours()}, run.slow_rounds) for each in scenarios]
        results = measure(cluster, jobs)
    rows, errors = [], {"auto": [], "ddp": []}
    for scenario, timings in zip(scenarios, results, strict=True):
        bound = {"Hook bound": scenario.predict().hook_bound * 1e3}
        rows.append(
            _replay_columns(scenario) | bound | _against_ddp(timings) | _processor_columns(timings)
        )
        for plan, way in (("auto", _OURS), ("ddp", STOCK)):
            errors[plan].append(abs(scenario.predict(plan).step * 1e3 / timings[way].step - 1))
    run.table(f"A replayed step on {RANKS} hosts at 1 Gbit/s or less, in ms", rows)
    run.table(
        "The simulator's error in these cases, given only the trace and the link's rate",
        [
            {"Predicting": way, "Mean": f"{statistics.mean(own):.1%}", "Worst": f"{max(own):.1%}"}
            for way, own in zip((_OURS, STOCK), errors.values(), strict=True)
        ],
    )
    _hold_to_tuned_ddp(run, rows)


def with_busy_cores(run: Run) -> None:
    ways, turns = {STOCK: Way(), _OURS: ours()}, 2 * run.slow_rounds
    large = scaled(RESNET, 10, 128 * MIB, _MAX_COMPUTE)
    small = scaled(RESNET, 0.5, 8 * MIB, _MAX_COMPUTE)
    replays = {
        "Replay, 128 MiB": large.replayed(ways, turns),
        "Replay, 8 MiB in 600 parameters": small.trained(ways, turns, parameters=600),
    }
    real = {f"Real, {name}": Job(make, ways, 2 * turns, 10) for name, make in _REAL_MODELS.items()}
    rows: list[Row] = []
    for hosts, jobs in ((RANKS, replays), (2, real)):
        with Cluster(hosts) as cluster:
            results = measure(cluster, list(jobs.values()))
        for (name, job), timings in zip(jobs.items(), results, strict=True):
            load = timings[TUNED].processor / timings[TUNED].step / cores()
            rows.append(
                {"Model": name, "Hosts": hosts, "Gbit/s": f"{job.gbit:g}", "Load": f"{load:.0%}"}
                | _against_ddp(timings)
                | _processor_columns(timings)
            )
    run.table("A step with little processor time to spare, in ms", rows)
    _hold_to_tuned_ddp(run, rows)


def overlap(run: Run) -> None:
    fitted = partial(_fit, max_gbit=0.25)
    balanced = [fitted(path, 1) for path in run.traces]
    in_depth = [RESNET] if RESNET in run.traces else run.traces
    slow = [fitted(path, 2) for path in in_depth]
    cases = [*((each, 0) for each in balanced), (fitted(in_depth[0], 1), 600)]
    cases += [(each, 0) for each in slow]
    ways = {
        _SILENT: Way("silent", {"bucket_cap_mb": 1}),
        _OURS: ours(),
        _OVERLAP: ours(overlap_forward=True),
    }
    with Cluster(RANKS) as cluster:
        jobs = [scenario.trained(ways, run.slow_rounds, count) for scenario, count in cases]
        results = measure(cluster, jobs)
    rows, over_bound, errors = [], [], []
    for (scenario, parameters), timings in zip(cases, results, strict=True):
        # Clipping, the optimizer and DDP's copies take time that no hook can save.
        rest = max(0.0, timings[_SILENT].step / 1e3 - scenario.compute)
        bound = scenario.predict(rest=rest, overlap_forward=True).forward_bound * 1e3
        step = timings[_OVERLAP].step
        row = _replay_columns(scenario) | {"Forward bound": bound}
        row["Trace"] += f", {parameters} parameters" if parameters else ""
        row |= {way: timings[way].step for way in (STOCK, TUNED, _OURS, _OVERLAP)}
        rows.append(row | {"Tuned / `overlap_forward`": timings[TUNED].step / step})
        over_bound.append(step / bound)
        errors.append(abs(timings[_OVERLAP].predicted / step - 1))
    run.table(f"A replayed step with clipping and SGD on {RANKS} hosts, in ms", rows)
    at_1, at_2 = over_bound[: -len(slow)], over_bound[-len(slow) :]
    run.at_most("Step / forward bound at wire / compute 1, worst case", 1.08, max(at_1))
    run.at_most("Step / forward bound at wire / compute 2, worst case", 1.03, max(at_2))
    _hold_overlap_to_plain_hook(run, results)
    run.at_most("Error of the hook's own prediction, worst case, in %", 5, 100 * max(errors))


def staleness(run: Run) -> None:
    scenarios = [fit(TRANSFORMER, ratio, _MAX_COMPUTE, 0.5) for ratio in (1, 4)]
    ways = {
        STOCK: Way(),
        "DDP's fp16 hook": Way("fp16"),
        "int8": ours(compression="int8"),
        "Staleness": ours(staleness=1),
        "Both": ours(staleness=1, compression="int8"),
    }
    with Cluster(RANKS) as cluster:
        jobs = [each.replayed(ways, run.slow_rounds, tunes_ddp=False) for each in scenarios]
        results = measure(cluster, jobs)
    rows = [
        _replay_columns(scenario)
        | {way: timing.step for way, timing in timings.items()}
        | {"Stock / both": timings[STOCK].step / timings["Both"].step}
        for scenario, timings in zip(scenarios, results, strict=True)
    ]
    run.table(f"A replayed step on {RANKS} hosts, in ms", rows)


def on_shared_hosts(run: Run) -> None:
    scenario = fit(TRANSFORMER, 2, _MAX_COMPUTE, 0.2, ranks=8, ranks_per_host=4)
    with Cluster((4, 4)) as cluster:
        (timings,) = measure(cluster, [scenario.replayed({_OURS: ours()}, run.slow_rounds)])
    predicted = {"Ours, predicted": scenario.predict().step * 1e3}
    row = _replay_columns(scenario) | _against_ddp(timings) | predicted
    run.table(f"A replayed step on 2 hosts of 4 ranks at {scenario.gbit:g} Gbit/s, in ms", [row])
