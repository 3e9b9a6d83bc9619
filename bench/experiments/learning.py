"""What compression and staleness cost in learning.

A task keeps its hyperparameters in every run and, for one seed, its first weights and batches.
"""

import statistics
from collections.abc import Mapping
from typing import Any

import bucketline
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads import learners, tweets
from bench.workloads.learners import Split

TASKS = {
    "Language model": learners.language_model,
    "Digits": learners.digits,
    "MiniLM": learners.sentiment,
}
WAYS: dict[str, dict[str, Any]] = {
    "int8": {"compression": "int8"},
    "int4": {"compression": "int4"},
    "Staleness": {"staleness": 1},
    "Staleness, uncorrected": {"staleness": 1, "correct_staleness": False},
}
# The most that a way may add to the exact loss, in %.
_GOALS = {"int4": 0.5, "Staleness": 2}


def final_losses(task: str, options: Mapping[str, Any], seed: int) -> dict[Split, float]:
    """Trains under the hook's `options`. Every rank calls it."""
    learner = TASKS[task](seed)
    # A fixed plan and algorithm keep timings from changing the results.
    ddp = bucketline.wrap(learner.model, plan="single", algorithm="direct", **options)
    for _ in range(learner.steps):
        learner.step(ddp)
    bucketline.state_of(ddp).close()
    return {split: learner.evaluate(split) for split in learner.splits}


def _held_out_losses(task: str, options: Mapping[str, Any], seeds: int) -> list[float]:
    return [final_losses(task, options, seed)["held-out"] for seed in range(seeds)]


def _measure(task: str, options: Mapping[str, Any], seeds: int) -> list[float]:
    return on_ranks(LocalRanks(2), _held_out_losses, task, options, seeds)[0]


def _row(task: str, way: str, losses: list[float], exact: list[float]) -> Row:
    changes = [own / other - 1 for own, other in zip(losses, exact, strict=True)]
    return {
        "Task": task,
        "Way": way,
        "Held-out loss": f"{statistics.mean(losses):.4f}",
        "Against exact": f"{sum(losses) / sum(exact) - 1:+.1%}",
        "By seed": f"{min(changes):+.1%} to {max(changes):+.1%}",
    }


def against_exact(run: Run) -> None:
    tweets.download()
    rows: list[Row] = []
    ratios: dict[str, list[float]] = {way: [] for way in WAYS}
    for task in TASKS:
        exact = _measure(task, {}, run.slow_rounds)
        rows.append(_row(task, "Exact", exact, exact) | {"Against exact": "", "By seed": ""})
        for way, options in WAYS.items():
            losses = _measure(task, options, run.slow_rounds)
            rows.append(_row(task, way, losses, exact))
            ratios[way].append(sum(losses) / sum(exact))
    run.table(f"The final loss on 2 ranks, as the mean of {run.slow_rounds} seeds", rows)
    for way, goal in _GOALS.items():
        run.at_most(
            f"{way}: % above the exact loss, worst task", goal, 100 * max(ratios[way]) - 100
        )
