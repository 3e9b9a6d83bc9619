"""The results of `bucketline simulate`, as JSON. docs/reference/cli.md lists the keys."""

from collections.abc import Callable
from typing import Any

from bucketline._cli.simulate_setup import Setup
from bucketline._planning import Prediction
from bucketline._planning.planners.comparison import Comparison
from bucketline._planning.planners.verdict import verdict


def as_json(comparison: Comparison, setup: Setup) -> dict[str, Any]:
    def by_plan(read: Callable[[Prediction], float]) -> dict[str, float]:
        return {name: read(each) for name, each in comparison.predictions.items()}

    auto, buckets = comparison.auto, comparison.workload.buckets
    return {
        "ranks": comparison.network.ranks,
        "verdict": _verdict(comparison),
        "step_ms_with": {options: _ms(step) for options, step in comparison.what_ifs.items()},
        "compute_times": setup.compute_times,
        "packed_bytes": comparison.workload.packed,
        "notes": setup.notes(comparison.network.ranks),
        "step_ms": by_plan(lambda each: _ms(each.step)),
        "exposed_ms": by_plan(lambda each: _ms(each.exposed)),
        "efficiency": by_plan(lambda each: round(each.efficiency, 6)),
        "collectives": by_plan(lambda each: each.collectives),
        "compute_ms": _ms(auto.compute),
        "hidden_ms": _ms(auto.hidden),
        "hook_bound_ms": _ms(auto.hook_bound),
        "forward_bound_ms": _ms(auto.forward_bound),
        "limit_ms": _ms(auto.limit),
        "bottleneck": auto.bottleneck,
        "critical_path": [{"kind": kind, "ms": _ms(time)} for kind, time in auto.critical_path],
        "groups": [
            {
                "buckets": group.buckets,
                "bytes": group.bytes(buckets),
                "lane": group.lane,
                "algorithm": group.algorithm,
                "deferred": group.deferred,
                "turn": group.turn,
            }
            for group in comparison.plans["auto"].groups
        ],
    }


def _verdict(comparison: Comparison) -> dict[str, Any]:
    found, rivals = verdict(comparison), comparison.rivals
    return {
        "answer": found.answer,
        "line": found.line,
        "step_ms": _ms(found.step),
        "stock_ddp_ms": _ms(rivals.stock),
        "best_bucket_size_ms": _ms(rivals.best_buckets),
        "best_bucket_cap_mb": rivals.bucket_cap_mb,
        "fp16_hook_ms": _ms(rivals.fp16_hook),
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 9)
