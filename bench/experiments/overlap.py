"""What `overlap_forward` gains in real loops."""

import statistics

from torch import nn

import bucketline
from bench.harness.cluster import Cluster, wire_seconds
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.workloads import loops

_HOSTS = 2
_PLANNING_STEPS, _TIMED_STEPS = 13, 7


def _steps_in_ms() -> dict[str, list[float]]:
    def step(loop: str, overlap_forward: bool) -> float:
        states = []

        def wrap(model: nn.Module) -> nn.Module:
            ddp = bucketline.wrap(model, overlap_forward=overlap_forward, lossless=False)
            states.append(bucketline.state_of(ddp))
            return ddp

        times = loops.step_times(loop, wrap, _PLANNING_STEPS + _TIMED_STEPS)
        for state in states:
            state.close()
        return statistics.median(times[_PLANNING_STEPS:]) * 1e3

    return {loop: [step(loop, False), step(loop, True)] for loop in loops.LOOPS}


def in_real_loops(run: Run) -> None:
    gbit = wire_seconds(loops.BYTES, 1, _HOSTS) / (loops.BLOCKS * loops.SECONDS_A_BLOCK)
    with Cluster(_HOSTS, gbit) as cluster:
        steps = on_ranks(cluster, _steps_in_ms)[0]
    gains = {loop: plain - deferring for loop, (plain, deferring) in steps.items()}
    kept = {loop: 100 * gain / gains[loops.USUAL] for loop, gain in gains.items()}
    rows: list[Row] = [
        {"Loop": loop, "Ours": plain, "With `overlap_forward`": deferring}
        | {"Gain kept": f"{kept[loop]:.0f}%"}
        for loop, (plain, deferring) in steps.items()
    ]
    run.table(f"A step with clipping and AdamW on {_HOSTS} hosts at wire / compute 1, in ms", rows)
    run.at_least("Share of the usual loop's gain, worst case, in %", 80, min(kept.values()))
