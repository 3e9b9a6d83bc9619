"""What `overlap_forward` gains in real loops and on a real model, and what it costs."""

import ctypes
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import bucketline
from bench.harness.cluster import Cluster, wire_seconds
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import MIB, Row
from bench.harness.training_job import TUNED, Job, Way, measure, ours
from bench.workloads import loops, pretrained
from bucketline import _planning

_HOSTS = 2
_PLANNING_STEPS, _STEPS_A_TURN = 10, 5
_OURS, _OVERLAP = "Ours", "With `overlap_forward`"
_GROUPS = 4  # of a plan that defers everything
_MMAP_THRESHOLD, _PAGE_OF_ITS_OWN = -3, 1 << 16  # for glibc's mallopt

_MakeOptimizer = Callable[[Any], torch.optim.Optimizer]


def _steps_in_ms(turns: int) -> dict[str, list[float]]:
    """Of each loop, without and with deferring. They all take turns."""
    states: list[bucketline.HookState] = []

    def wrap(model: nn.Module, overlap_forward: bool) -> nn.Module:
        ddp = bucketline.wrap(model, overlap_forward=overlap_forward, lossless=False)
        states.append(bucketline.state_of(ddp))
        return ddp

    def take_turn(step: Callable[[], float], steps: int) -> list[float]:
        times = [step() * 1e3 for _ in range(1 + steps)]
        for state in states:
            state.flush()
        return times[1:]  # the first had no all-gathers to wait for

    ways = list(itertools.product(loops.LOOPS, (False, True)))
    steps = {way: loops.stepper(way[0], partial(wrap, overlap_forward=way[1])) for way in ways}
    times: dict[tuple[str, bool], list[float]] = {way: [] for way in ways}
    for step in steps.values():
        take_turn(step, _PLANNING_STEPS)
    for way in ways * turns:
        times[way] += take_turn(steps[way], _STEPS_A_TURN)
    for state in states:
        state.close()
    return {
        loop: [statistics.median(times[loop, each]) for each in (False, True)]
        for loop in loops.LOOPS
    }


def in_real_loops(run: Run) -> None:
    gbit = wire_seconds(loops.BYTES, 1, _HOSTS) / (loops.BLOCKS * loops.SECONDS_A_BLOCK)
    with Cluster(_HOSTS, gbit) as cluster:
        steps = on_ranks(cluster, _steps_in_ms, run.slow_rounds)[0]
    gains = {loop: plain - deferring for loop, (plain, deferring) in steps.items()}
    kept = {loop: 100 * gain / gains[loops.USUAL] for loop, gain in gains.items()}
    rows: list[Row] = [
        {"Loop": loop, _OURS: plain, _OVERLAP: deferring, "Gain kept": f"{kept[loop]:.0f}%"}
        for loop, (plain, deferring) in steps.items()
    ]
    run.table(f"A step with clipping and AdamW on {_HOSTS} hosts at wire / compute 1, in ms", rows)
    run.at_least("Share of the usual loop's gain, worst case, in %", 80, min(kept.values()))


def on_a_pretrained_model(run: Run) -> None:
    make = pretrained.RESNET.fetched()
    size = sum(each.nbytes for each in make(0).parameters())
    with Cluster(_HOSTS) as cluster:
        (silent,) = measure(cluster, [Job(make, {"": Way("silent")}, 1, tunes_ddp=False)])
        compute = silent[""].step
        gbit = wire_seconds(size, 1, _HOSTS) / (compute / 1e3)
        ways = {_OURS: ours(), _OVERLAP: ours(overlap_forward=True)}
        (timings,) = measure(cluster, [Job(make, ways, run.slow_rounds, gbit)])
    steps = {name: timing.step for name, timing in timings.items()}
    row = {"Model": pretrained.RESNET.name, "Gbit/s": f"{gbit:.2f}", "Sending nothing": compute}
    run.table(f"A step on {_HOSTS} hosts at wire / compute 1, in ms", [row | steps])
    run.at_least("Times as fast as tuned DDP", 1.2, steps[TUNED] / steps[_OVERLAP])


def _wrapped(model: nn.Module, *, defers: bool) -> nn.Module:
    """Under a plan of equal groups, since the planner defers nothing on local ranks."""
    buckets = tuple(
        _planning.Bucket((_planning.Parameter(name, each.nbytes),), "float32")
        for name, each in reversed(list(model.named_parameters()))
    )
    groups = tuple(
        _planning.Group(tuple(members.tolist()), 0, "direct", float(defers), _GROUPS - number)
        for number, members in enumerate(torch.arange(len(buckets)).chunk(_GROUPS))
    )
    workload = _planning.Workload(type(model).__name__, buckets)
    profile = _planning.Profile(workload, _planning.Network(2), _planning.Plan("auto", groups))
    with tempfile.NamedTemporaryFile() as file:
        _planning.save_profile(profile, file.name)
        return bucketline.wrap(model, overlap_forward=defers, plan=file.name)


def _stepper(
    width: int, layers: int, make_optimizer: _MakeOptimizer, *, defers: bool, activations: int = 0
) -> Callable[[], None]:
    """The `activations` bytes exist from the start of the forward pass to its end."""
    ddp = _wrapped(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))), defers=defers)
    parameters = list(ddp.parameters())
    optimizer = make_optimizer(parameters)

    def step() -> None:
        ballast = torch.ones(activations, dtype=torch.uint8)
        loss = ddp(torch.ones(2, width)).square().mean()
        del ballast
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _processor_us(make_optimizer: _MakeOptimizer, layers: int, rounds: int) -> list[float]:
    """Of all threads, for a parameter and step, without and with deferring. The two take turns."""
    steps = [_stepper(128, layers, make_optimizer, defers=each) for each in (False, True)]
    times: list[list[float]] = [[], []]
    for _ in range(_PLANNING_STEPS + rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.process_time()
            step()
            own.append((time.process_time() - start) / (2 * layers) * 1e6)
    return [statistics.median(own[_PLANNING_STEPS:]) for own in times]


def _peak_mib(make_optimizer: _MakeOptimizer, defers: bool) -> float:
    """Resident memory, above that before the model was made."""

    def mib(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024

    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _PAGE_OF_ITS_OWN)  # so that a freed tensor leaves
    before = mib("VmRSS")
    step = _stepper(1024, 16, make_optimizer, defers=defers, activations=4 * 64 * MIB)
    for number in range(6):
        if number == 4:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        step()
    return mib("VmHWM") - before


def processor_time(run: Run) -> None:
    adamw, ranks, rows = torch.optim.AdamW, LocalRanks(2), list[Row]()
    sgd = partial(torch.optim.SGD, momentum=0.9)
    for name, make in {"SGD with momentum": sgd, "Fused AdamW": partial(adamw, fused=True)}.items():
        plain, deferring = on_ranks(ranks, _processor_us, make, 300, 2 * run.rounds)[0]
        rows.append(
            {"Optimizer": name, _OURS: plain, _OVERLAP: deferring, "More": deferring - plain}
        )
    run.table(f"Processor time for each of 600 parameters in {_GROUPS} groups, in µs a step", rows)
    run.at_most("More for a parameter, worst case, in µs", 30, max(row["More"] for row in rows))


def memory(run: Run) -> None:
    adamw, ranks, rows = torch.optim.AdamW, LocalRanks(2), list[Row]()
    for name, value in (("fused", True), ("foreach", False), ("foreach", True)):
        make = partial(adamw, **{name: value})
        plain, deferring = (on_ranks(ranks, _peak_mib, make, each)[0] for each in (False, True))
        rows.append(
            {
                "AdamW": f"`{name}={value}`",
                _OURS: plain,
                _OVERLAP: deferring,
                "More": deferring - plain,
            }
        )
    run.table("Peak memory with 16 weights of 4 MiB in groups of 16 MiB, in MiB", rows)
