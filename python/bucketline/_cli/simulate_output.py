"""The results of `bucketline simulate`, as text and as JSON."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from bucketline import _text
from bucketline._cli.simulate_setup import Setup
from bucketline._planning import Prediction
from bucketline._planning.planners.comparison import Comparison, wrap_call

_GROUPS_LISTED = 12
_ANSWERS = {
    "yes": "helps, and trains the same model",
    "as-tuned-ddp": "helps, but stock DDP with its best bucket size does about as well",
    "with-changed-gradients": "helps with options that change the gradients",
    "no": "gains too little to be worth adopting for speed",
}


def as_json(comparison: Comparison, setup: Setup) -> dict[str, Any]:
    auto, plans, buckets = comparison.auto, comparison.predictions, comparison.workload.buckets
    answer, options, step = comparison.verdict()
    cap, tuned = comparison.best_bucket_size
    return {
        "ranks": comparison.network.ranks,
        "verdict": {
            "answer": answer,
            "line": None if answer == "no" else f"model = bucketline.{wrap_call(options)}",
            "step_ms": _ms(step),
            "stock_ddp_ms": _ms(comparison.stock),
            "best_bucket_size_ms": _ms(tuned),
            "best_bucket_cap_mb": cap,
            "fp16_hook_ms": _ms(comparison.fp16_hook),
        },
        "step_ms_with": {
            each.written_after(comparison.options): _ms(seconds)
            for each, seconds in comparison.what_ifs.items()
        },
        "compute_times": setup.compute_times,
        "packed_bytes": comparison.workload.packed,
        "notes": setup.notes(comparison.network.ranks),
        "step_ms": {name: _ms(each.step) for name, each in plans.items()},
        "exposed_ms": {name: _ms(each.exposed) for name, each in plans.items()},
        "efficiency": {name: round(each.efficiency, 6) for name, each in plans.items()},
        "collectives": {name: each.collectives for name, each in plans.items()},
        "compute_ms": _ms(auto.compute),
        "hidden_ms": _ms(auto.hidden),
        **{f"{name.replace(' ', '_')}_ms": _ms(bound) for name, bound in _bounds(auto).items()},
        "bottleneck": auto.bottleneck,
        "critical_path": [{"kind": kind, "ms": _ms(time)} for kind, time in auto.critical_path],
        "groups": [
            {**dataclasses.asdict(group), "bytes": group.bytes(buckets)}
            for group in comparison.plans["auto"].groups
        ],
    }


def as_text(comparisons: Sequence[Comparison], setup: Setup) -> str:
    last = comparisons[-1]
    ranks = last.network.ranks
    parts = [_what_ifs(last), _conditions(comparisons, setup)]
    if len(comparisons) > 1:
        parts.append(_scaling(comparisons))
    parts.append(_plans(last))
    if ranks > 1:
        parts.append(_groups(last))
    parts.append(_causes(last.auto))
    return "\n\n".join("\n".join(lines) for lines in parts)


def _what_ifs(comparison: Comparison) -> Iterator[str]:
    answer, options, _ = comparison.verdict()
    advice = "keep DDP" if answer == "no" else f"write bucketline.{wrap_call(options)}"
    ranks = _text.count(comparison.network.ranks, "rank")
    yield f"On {ranks}, Bucketline {_ANSWERS[answer]}: {advice}."
    rows = [["", "step ms", "gain", "gradients"]]
    for way, step, gradients in comparison.rows():
        rows.append([way, _time(step), f"{comparison.stock / step if step else 1:.2f}x", gradients])
    yield from _text.table(rows)


def _conditions(comparisons: Sequence[Comparison], setup: Setup) -> Iterator[str]:
    workload = setup.workload
    update = min(workload.update, workload.rest)
    times = {"forward": workload.forward, "backward": workload.backward}
    times |= {"accumulation": workload.accumulation, "update": update}
    times["other" if update else "update and other"] = workload.rest - update
    yield (
        f"{workload.model}: {_text.size(workload.bytes)} of gradients in {len(workload.buckets):,} "
        f"{'layers' if workload.forward_by_bucket else 'buckets'}; {_listed(times)}"
    )
    if workload.packed is not None and comparisons[-1].network.packs:
        yield f"Lossless coding leaves {_text.size(workload.packed)} of one rank's gradients"
    yield f"Compute times are {setup.compute_times}"
    yield f"Simulated on {setup.conditions}"
    yield from dict.fromkeys(note for c in comparisons for note in setup.notes(c.network.ranks))


def _scaling(comparisons: Sequence[Comparison]) -> Iterator[str]:
    yield "Step time in ms, and the scaling efficiency of auto:"
    rows = [["ranks", *comparisons[0].predictions, *_bounds(comparisons[0].auto), "efficiency"]]
    for each in comparisons:
        steps = [prediction.step for prediction in each.predictions.values()]
        times = map(_time, (*steps, *_bounds(each.auto).values()))
        rows.append([f"{each.network.ranks:,}", *times, f"{each.auto.efficiency:.0%}"])
    yield from _text.table(rows)


def _plans(comparison: Comparison) -> Iterator[str]:
    yield f"The plans on {_text.count(comparison.network.ranks, 'rank')}:"
    rows = [["plan", "step ms", "exposed ms", "efficiency", "collectives"]]
    for name, each in comparison.predictions.items():
        times = _time(each.step), _time(each.exposed)
        rows.append([name, *times, f"{each.efficiency:.0%}", f"{each.collectives:,}"])
    for name, step in _bounds(comparison.auto).items():
        rows.append([name, _time(step), _time(step - comparison.auto.compute), "", ""])
    yield from _text.table(rows)


def _groups(comparison: Comparison) -> Iterator[str]:
    yield "The groups of auto:"
    buckets, plan = comparison.workload.buckets, comparison.plans["auto"]
    rows = [["leaves after", "at ms", "size", "lane", "algorithm"] + ["deferred"] * plan.defers]
    for group in plan.groups[:_GROUPS_LISTED]:
        last, size = buckets[group.buckets[-1]], _text.size(group.bytes(buckets))
        rows.append([last.name, _time(last.ready), size, str(group.lane), group.algorithm])
        rows[-1] += [f"{group.deferred:.0%}"] * plan.defers
    yield from _text.table(rows)
    if (left_out := len(plan.groups) - _GROUPS_LISTED) > 0:
        yield f"  and {left_out:,} more, which --json lists"


def _causes(auto: Prediction) -> Iterator[str]:
    # Each kind once, since deferred groups make them alternate many times.
    path: defaultdict[str, float] = defaultdict(float)
    for kind, seconds in auto.critical_path:
        path[kind] += seconds
    yield f"Critical path: {_listed(path) or 'empty'}"
    yield f"Bottleneck: {auto.bottleneck}"
    if auto.hidden:
        yield f"Hidden behind the next step: {_time(auto.hidden)} ms of all-gathers"


def _bounds(auto: Prediction) -> dict[str, float]:
    return {"hook bound": auto.hook_bound, "forward bound": auto.forward_bound, "limit": auto.limit}


def _listed(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {_time(seconds)} ms" for name, seconds in times.items() if seconds)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 9)
