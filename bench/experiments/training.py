"""Step times of replayed training on emulated hosts, against stock DDP and the simulator.

    python -m bench.experiments.training plans       auto, the hook bound, and DDP by bucket size
    python -m bench.experiments.training pipeline    staleness and compression, as the link slows
    python -m bench.experiments.training papers      the papers' plans, on links with added delay
    python -m bench.experiments.training hosts       as plans, on 2 hosts with 4 ranks each
    python -m bench.experiments.training overlap     overlap_forward, with clipping and an optimizer

It needs what bench.harness.cluster needs. With --output, training_plots can draw the result.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.cluster import Cluster
from bench.harness.replay_job import Case, measure
from bench.harness.tables import Row, print_table
from bench.workloads.scenarios import RANKS, Scenario, fit
from bucketline._planning import PLAN_NAMES

_TRACES = Path(__file__).parents[1] / "traces"
_SHIPPED = sorted(_TRACES.glob("*.csv"))
_BUCKET_CAPS_MB = (0.25, 1, 5, 25)

Times = dict[str, float]  # in ms, by the name of the case


class Experiment(NamedTuple):
    cases: Callable[[Scenario, int, Path | None], dict[str, Case]]
    row: Callable[[Scenario, Times], Row]
    defaults: dict[str, Any]


def _plans_cases(scenario: Scenario, steps: int, keep: Path | None) -> dict[str, Case]:
    cases = {
        "auto": scenario.case("bucketline", steps, keep),
        "no sending": scenario.case("ddp-silent", min(steps, 3), bucket_cap_mb=_BUCKET_CAPS_MB[0]),
    }
    for cap in _BUCKET_CAPS_MB:
        # Naming DDP's default cap would take away its small first bucket.
        options = {} if cap == 25 else {"bucket_cap_mb": cap}
        cases[f"ddp {cap}"] = scenario.case("ddp", min(steps, 3), **options)
    return cases


def _plans_row(scenario: Scenario, times: Times) -> Row:
    predicted = scenario.predict()
    best_cap = min(_BUCKET_CAPS_MB, key=lambda cap: times[f"ddp {cap}"])
    return {
        "compute": scenario.compute * 1e3,
        "no sending": times["no sending"],
        "hook bound": predicted.hook_bound * 1e3,
        "auto": times["auto"],
        "auto predicted": predicted.step * 1e3,
        "ddp": times["ddp 25"],
        "ddp predicted": scenario.predict("ddp").step * 1e3,
        "best ddp": times[f"ddp {best_cap}"],
        "best cap": best_cap,
        "auto/bound": times["auto"] / (predicted.hook_bound * 1e3),
        "auto/best ddp": times["auto"] / times[f"ddp {best_cap}"],
    }


def _pipeline_cases(scenario: Scenario, steps: int, keep: Path | None) -> dict[str, Case]:
    return {
        "ddp": scenario.case("ddp", min(steps, 3)),
        "ddp fp16": scenario.case("ddp-fp16", min(steps, 3)),
        "stale": scenario.case("bucketline", steps, keep, staleness=1),
        "stale int8": scenario.case("bucketline", steps, keep, staleness=1, compression="int8"),
    }


def _pipeline_row(scenario: Scenario, times: Times) -> Row:
    limit = max(scenario.compute, scenario.wire) * 1e3
    return {
        "compute": scenario.compute * 1e3,
        "limit": limit,
        **times,
        "stale/limit": times["stale"] / limit,
        "ddp/stale int8": times["ddp"] / times["stale int8"],
        "ddp fp16/stale int8": times["ddp fp16"] / times["stale int8"],
    }


def _papers_cases(scenario: Scenario, steps: int, keep: Path | None) -> dict[str, Case]:
    # The papers plan layer by layer, so every layer gets a bucket of its own.
    return {
        name: scenario.case("bucketline", steps, keep, plan=name, bucket_cap_mb=1e-6)
        for name in PLAN_NAMES
    }


def _papers_row(scenario: Scenario, times: Times) -> Row:
    predicted = {f"{name} predicted": scenario.predict(name).step * 1e3 for name in PLAN_NAMES}
    return {"hook bound": scenario.predict().hook_bound * 1e3, **times, **predicted}


def _overlap_cases(scenario: Scenario, steps: int, keep: Path | None) -> dict[str, Case]:
    cases = _plans_cases(scenario, steps, keep)
    # These two run one after the other, since the machine's speed changes by the minute.
    del cases["no sending"]
    cases["no sending"] = scenario.case("ddp-in-step", 2 * steps, bucket_cap_mb=1)
    cases["overlap"] = scenario.case("bucketline", 2 * steps, keep, overlap_forward=True)
    return cases


def _overlap_row(scenario: Scenario, times: Times) -> Row:
    best = min(times[f"ddp {cap}"] for cap in _BUCKET_CAPS_MB)
    # Clipping, the optimizer and DDP's copies take time that no hook can save.
    rest = max(0.0, times["no sending"] / 1e3 - scenario.compute)
    bound = scenario.predict(rest=rest, overlap_forward=True).forward_bound * 1e3
    return {
        "compute": scenario.compute * 1e3,
        "no sending": times["no sending"],
        "wire": scenario.wire * 1e3,
        "forward bound": bound,
        "overlap": times["overlap"],
        "its prediction": times["overlap predicted"],
        "plain hook": times["auto"],
        "ddp": times["ddp 25"],
        "best ddp": best,
        "overlap/bound": times["overlap"] / bound,
        "plain hook/overlap": times["auto"] / times["overlap"],
        "best ddp/overlap": best / times["overlap"],
    }


_EXPERIMENTS = {
    "overlap": Experiment(
        _overlap_cases,
        _overlap_row,
        {"traces": _SHIPPED, "ratios": [1, 2], "max_gbit": 0.25, "parameters": 0},
    ),
    "plans": Experiment(_plans_cases, _plans_row, {"traces": _SHIPPED}),
    "pipeline": Experiment(_pipeline_cases, _pipeline_row, {"ratios": [0.5, 1, 2, 4]}),
    "papers": Experiment(
        _papers_cases, _papers_row, {"ratios": [0.5], "delay_ms": 1, "max_gbit": 0.1}
    ),
    "hosts": Experiment(
        _plans_cases, _plans_row, {"ratios": [2], "hosts": 2, "ranks_per_host": 4, "max_gbit": 0.2}
    ),
}


def _run(
    experiment: Experiment, scenarios: Sequence[Scenario], steps: int, keep: Path | None
) -> list[Row]:
    cases = [experiment.cases(scenario, steps, keep) for scenario in scenarios]
    first = scenarios[0]
    shape = [first.ranks_per_host] * (first.ranks // first.ranks_per_host)
    with Cluster(shape, delay_ms=first.delay_ms) as cluster:
        timings = iter(measure(cluster, [case for named in cases for case in named.values()]))
    rows = []
    for scenario, named in zip(scenarios, cases, strict=True):
        times = {}
        for name, timing in zip(named, timings, strict=False):
            times[name] = timing.step * 1e3
            if scenario.parameters is not None and timing.predicted is not None:
                times[f"{name} predicted"] = timing.predicted * 1e3
        rows.append(scenario.describe() | experiment.row(scenario, times))
    return rows


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"needs a number above 0; got {text}")
    return float(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    experiments = parser.add_subparsers(dest="experiment", required=True)
    for name, experiment in _EXPERIMENTS.items():
        add = (options := experiments.add_parser(name)).add_argument
        add("--traces", type=Path, nargs="+", default=[_TRACES / "transformer.csv"], metavar="CSV")
        add("--ratios", type=_positive, nargs="+", default=[0.5, 1, 2], help="wire over compute")
        add("--max-compute-ms", type=_positive, default=250, help="longer traces are sped up")
        add("--max-gbit", type=_positive, default=1, help="gradients shrink to fit this link")
        add("--delay-ms", type=int, default=0)
        add("--hosts", type=int, choices=range(2, 17), default=RANKS, metavar="N")
        add("--ranks-per-host", type=int, choices=range(1, 9), default=1, metavar="N")
        add("--steps", type=int, choices=range(1, 101), default=5, metavar="N")
        add("--parameters", type=int, metavar="N", help="train at least so many, with an optimizer")
        add("--keep", type=Path, metavar="FOLDER", help="save the hook's profiles and timelines")
        add("--output", type=Path, metavar="JSON")
        options.set_defaults(**experiment.defaults)
    arguments = parser.parse_args()
    try:
        scenarios = [
            fit(
                path,
                ratio,
                arguments.max_compute_ms / 1e3,
                arguments.max_gbit,
                arguments.delay_ms,
                arguments.hosts * arguments.ranks_per_host,
                arguments.ranks_per_host,
            )
            for path in arguments.traces
            for ratio in arguments.ratios
        ]
        scenarios = [dataclasses.replace(s, parameters=arguments.parameters) for s in scenarios]
        if arguments.keep is not None:
            arguments.keep.mkdir(parents=True, exist_ok=True)
        rows = _run(_EXPERIMENTS[arguments.experiment], scenarios, arguments.steps, arguments.keep)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"training: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print_table(rows)
    if arguments.output is not None:
        arguments.output.write_text(json.dumps(rows, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
