"""The claims of Linear Pipelining, MG-WFBP and ASC-WFBP. Other sections show the other two's."""

import dataclasses

from bench.harness.cluster import Cluster
from bench.harness.run import Run
from bench.harness.tables import MIB, Row, size_label
from bench.harness.teams import race, torch_team
from bench.harness.training_job import measure, ours
from bench.workloads.scenarios import RANKS, RESNET, fit
from bucketline._planning import PLAN_NAMES, Interference
from bucketline._planning.formats.trace_file import load_trace
from bucketline._planning.model.links import linear_network
from bucketline._planning.planners.comparison import Comparison

# MG-WFBP's all-reduce on 16 K80s with 10GbE.
_PAPER_RANKS, _PAPER_STARTUP, _PAPER_PER_BYTE = 16, 972e-6, 1.97e-9


def linear_pipelining(run: Run) -> None:
    size, gbit = 8 * MIB, 0.5
    labels = {name: f"`{name}`" for name in ("auto", "chain", "tree", "halving-doubling", "ring")}
    labels["gloo"] = "Gloo"
    rows: list[Row] = []
    with Cluster(8, gbit) as cluster, torch_team(cluster) as team:
        for collective, ranks in [*(("broadcast", n) for n in (2, 4, 8)), ("all_reduce", 8)]:
            case = {"bytes": size, "collective": collective, "ranks": ranks}
            costs = race(team.entries(case, *labels), run.slow_rounds)
            ms = {labels[who]: cost.time * 1e3 for who, cost in costs.items()}
            rows.append({"Collective": collective, "Hosts": ranks, **ms})
    run.table(f"{size_label(size)} at {gbit:g} Gbit/s, in ms", rows)


def _plan_columns(ms: dict[str, float]) -> Row:
    pairs = (("wfbp", "mg-wfbp"), ("single", "mg-wfbp"), ("mg-wfbp", "asc-wfbp"))
    return {f"`{name}`": ms[name] for name in PLAN_NAMES} | {
        f"`{slow}` / `{fast}`": ms[slow] / ms[fast] for slow, fast in pairs
    }


def merging(run: Run) -> None:
    scenario = fit(RESNET, 0.5, 0.2, 0.1, delay_ms=1)
    # The papers plan layer by layer, so every layer gets a bucket of its own.
    ways = {name: ours(plan=name, bucket_cap_mb=1e-6) for name in PLAN_NAMES}
    with Cluster(RANKS, delay_ms=scenario.delay_ms) as cluster:
        (timings,) = measure(cluster, [scenario.replayed(ways, run.slow_rounds, tunes_ddp=False)])
    run.table(
        f"The resnet trace replayed on {RANKS} hosts at {scenario.gbit:g} Gbit/s with "
        f"{scenario.delay_ms} ms of delay, and wire at half of compute, in ms",
        [_plan_columns({name: timing.step for name, timing in timings.items()})],
    )


def merging_simulated(run: Run) -> None:
    """The paper's constants, scaled as for its ring: by the hops, and by each rank's bytes."""
    rows: list[Row] = []
    for ranks in (8, 64):
        hops = (ranks - 1) / (_PAPER_RANKS - 1)
        per_byte = _PAPER_PER_BYTE * hops * _PAPER_RANKS / ranks
        network = dataclasses.replace(
            linear_network(ranks, _PAPER_STARTUP * hops, per_byte),
            interference=Interference(transfers=2),
        )
        predictions = Comparison(load_trace(RESNET), network).predictions
        ms = {name: each.step * 1e3 for name, each in predictions.items()}
        rows.append({"Ranks": ranks} | _plan_columns(ms))
    run.table("The resnet trace simulated on MG-WFBP's cluster, in ms", rows)
