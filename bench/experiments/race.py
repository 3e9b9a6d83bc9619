"""The time to exact training's final loss, where the wire takes 8 times as long as computing.

A way that learns less from a step gets a longer schedule. Its settings and that length are chosen
on the validation set, with a seed of their own. Losses come from runs on an unlimited link. Times
come from short runs on the slow link, whose last steps give the pace of all later ones.
"""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from bench.experiments import plots
from bench.harness.cluster import PAYLOAD_SHARE, Cluster
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads.contenders import STOCK, Contender, contenders
from bench.workloads.learners import Split, language_model

_HOSTS = 2
_WIRE_OVER_COMPUTE = 8
# The limiter's usual burst would let a whole compressed step through at once.
_BURST_KIB = 4
_STEPS, _LONGER_STEPS = 500, 600
_TUNING_SEED = 10
_TIMED_STEPS, _STEADY_STEPS = 120, 100
# A run goes on for so many steps after its schedule, in case it has just missed the loss.
_EXTRA_STEPS = 40

Curve = dict[int, float]  # the loss by step


class Training(NamedTuple):
    contender: Contender
    steps: int  # of the schedule
    seed: int
    split: Split


def _interval(contender: Contender) -> int:
    """Between evaluations. Ranks that train locally are evaluated just after they have averaged."""
    period = contender.settings.get("period", 1)
    return period * math.ceil(20 / period)


def _curve(training: Training) -> Curve:
    learner, curve = language_model(training.seed, training.steps), {}
    interval = _interval(training.contender)
    # A choice needs only the loss at the schedule's end.
    evaluated = [training.steps]
    if training.split == "held-out":
        evaluated = [*range(interval, training.steps + max(_EXTRA_STEPS, interval) + 1, interval)]
    with training.contender.training(learner) as module:
        for step in range(1, evaluated[-1] + 1):
            learner.step(module)
            if step in evaluated:
                curve[step] = learner.evaluate(training.split)
    return curve


def _clock(contender: Contender) -> list[float]:
    """The seconds until the end of each of the first steps."""
    learner, ends = language_model(0), []
    with contender.training(learner) as module:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            learner.step(module)
            ends.append(time.perf_counter() - start)
    return ends


def _compute_and_bytes() -> tuple[float, int]:
    """The seconds of a forward and a backward pass, and the size of the gradients."""
    learner, times = language_model(0), []
    for _ in range(_TIMED_STEPS):
        learner.optimizer.zero_grad()
        start = time.perf_counter()
        learner.loss(learner.model, next(learner.batches)).backward()
        times.append(time.perf_counter() - start)
    return statistics.median(times), sum(each.nbytes for each in learner.model.parameters())


def _each(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(each) for each in arguments]


def _link() -> tuple[float, float]:
    """The seconds of computing, and the link's Gbit/s."""
    with Cluster(_HOSTS) as cluster:
        compute, size = on_ranks(cluster, _compute_and_bytes)[0]
    bits = 8 * size * 2 * (_HOSTS - 1) / _HOSTS
    return compute, bits / (_WIRE_OVER_COMPUTE * compute) / PAYLOAD_SHARE / 1e9


def _curves(trainings: Sequence[Training]) -> list[Curve]:
    with Cluster(_HOSTS) as cluster:
        return on_ranks(cluster, _each, _curve, trainings)[0]


def _clocks(timed: Sequence[Contender], gbit: float) -> list[list[float]]:
    """Each in new processes, since torchft leaves threads running."""
    with Cluster(_HOSTS, gbit, burst_kib=_BURST_KIB) as cluster:
        return [on_ranks(cluster, _clock, each)[0] for each in timed]


def _pace(clock: Sequence[float]) -> float:
    return (clock[-1] - clock[-1 - _STEADY_STEPS]) / _STEADY_STEPS


def _seconds(clock: Sequence[float], steps: float) -> float:
    if steps <= len(clock):
        return clock[round(steps) - 1]
    return clock[-1] + (steps - len(clock)) * _pace(clock)


def _choose(gbit: float) -> list[tuple[Contender, int]]:
    """Each way's fastest settings, with the steps that should bring them to the exact loss."""
    tried = contenders()
    trainings = [Training(each, _STEPS, _TUNING_SEED, "validation") for each in tried]
    *curves, longer = _curves([*trainings, trainings[0]._replace(steps=_LONGER_STEPS)])
    exact = curves[0][_STEPS]
    # The loss falls about in proportion to the logarithm of the schedule's length.
    slope = (exact - longer[_LONGER_STEPS]) / math.log(_LONGER_STEPS / _STEPS)
    best: dict[str, tuple[float, Contender, int]] = {}
    for contender, curve, clock in zip(tried, curves, _clocks(tried, gbit), strict=True):
        needed, interval = _STEPS * math.exp((curve[_STEPS] - exact) / slope), _interval(contender)
        seconds = _seconds(clock, needed)
        print(contender.name, contender.settings, f"{needed:.0f} steps, {seconds:.1f} s")
        if contender.name not in best or seconds < best[contender.name][0]:
            best[contender.name] = seconds, contender, interval * round(needed / interval)
    return [(contender, steps) for _, contender, steps in best.values()]


def _mean_curves(chosen: Sequence[tuple[Contender, int]], seeds: int) -> dict[str, Curve]:
    trainings = [Training(*each, seed, "held-out") for each in chosen for seed in range(seeds)]
    runs: dict[str, list[Curve]] = {}
    for training, curve in zip(trainings, _curves(trainings), strict=True):
        runs.setdefault(training.contender.name, []).append(curve)
    return {
        name: {step: statistics.mean(each[step] for each in curves) for step in curves[0]}
        for name, curves in runs.items()
    }


def _median_clocks(timed: Sequence[Contender], gbit: float, rounds: int) -> dict[str, list[float]]:
    order = [
        each for seed in range(rounds) for each in random.Random(seed).sample(timed, len(timed))
    ]
    runs: dict[str, list[list[float]]] = {}
    for contender, clock in zip(order, _clocks(order, gbit), strict=True):
        runs.setdefault(contender.name, []).append(clock)
    return {name: sorted(clocks, key=_pace)[rounds // 2] for name, clocks in runs.items()}


def _steps_to(target: float, curve: Curve) -> float | None:
    """Interpolated between evaluations, and None if the curve stays above the target."""
    for (before, above), (step, loss) in itertools.pairwise(curve.items()):
        if loss <= target:
            return float(np.interp(target, [loss, above], [step, before]))
    return None


def _second_tries(
    chosen: Sequence[tuple[Contender, int]], curves: dict[str, Curve], target: float
) -> list[tuple[Contender, int]]:
    """The ways that came close, with longer schedules. One seed may have misjudged their length."""
    return [
        (contender, _interval(contender) * math.ceil(1.15 * steps / _interval(contender)))
        for contender, steps in chosen
        if target < min(curves[contender.name].values()) < 1.03 * target
    ]


def _row(way: tuple[Contender, int], curve: Curve, clock: list[float], target: float) -> Row:
    contender, schedule = way
    steps = _steps_to(target, curve)
    return {
        "Way": contender.name,
        "Settings": "" if contender.name.startswith("Ours") else contender.described_settings,
        "Schedule": schedule,
        "A step, ms": _pace(clock) * 1e3,
        "Steps": round(steps or max(curve)),
        "Seconds": _seconds(clock, steps or max(curve)),
        "Loss by then": "reached" if steps else f"{curve[max(curve)] / target - 1:.1%} above",
    }


def to_the_exact_loss(run: Run) -> None:
    compute, gbit = _link()
    chosen = _choose(gbit)
    curves = _mean_curves(chosen, run.slow_rounds)
    target = curves[STOCK][_STEPS]
    again = _second_tries(chosen, curves, target)
    curves |= _mean_curves(again, run.slow_rounds)
    ways = {way[0].name: way for way in (*chosen, *again)}
    clocks = _median_clocks([contender for contender, _ in chosen], gbit, run.slow_rounds)
    rows = {name: _row(way, curves[name], clocks[name], target) for name, way in ways.items()}
    setting = f"{_HOSTS} hosts at {gbit * 1e3:.0f} Mbit/s, computing for {compute * 1e3:.1f} ms"
    run.table(f"Reaching a held-out loss of {target:.4f} on {setting}", [*rows.values()])
    ours = [name for name in rows if name.startswith("Ours") and _steps_to(target, curves[name])]
    best = min((rows[name]["Seconds"] for name in ours), default=math.inf)
    run.at_least("Stock DDP's time / our best", 6, rows[STOCK]["Seconds"] / best)
    by_time = {
        name: {_seconds(clocks[name], step): loss for step, loss in curve.items()}
        for name, curve in curves.items()
    }
    run.plot("race", plots.race(by_time, target, f"The language model on {setting}."))
