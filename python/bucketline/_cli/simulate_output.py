"""The results of `bucketline simulate`, as text."""

from collections.abc import Sequence

from bucketline import _text
from bucketline._cli.simulate_setup import Setup
from bucketline._planning import Network, Prediction, Workload
from bucketline._planning.planners.advice import DEFAULTS, Options
from bucketline._planning.planners.comparison import Comparison
from bucketline._planning.planners.verdict import verdict

_GROUPS_LISTED = 12
_ANSWERS = {
    "yes": "Bucketline helps, and trains the same model",
    "as-tuned-ddp": "Bucketline helps, but stock DDP with its best bucket size does about as well",
    "with-changed-gradients": "Bucketline helps with options that change the gradients",
    "no": "Bucketline gains too little to be worth adopting for speed",
}


def as_text(comparisons: Sequence[Comparison], setup: Setup) -> str:
    last = comparisons[-1]
    ranks = last.network.ranks
    parts = [_verdict(last), _conditions(comparisons, setup)]
    if last.what_ifs:
        parts.append(["With other options:", *_what_ifs(last)])
    if len(comparisons) > 1:
        heading = "Step time in ms, and the scaling efficiency of auto:"
        parts.append([heading, *_scaling(comparisons)])
    parts.append([f"The plans on {_text.count(ranks, 'rank')}:", *_plans(last)])
    if ranks > 1:
        parts.append(["The groups of auto:", *_groups(last)])
    parts.append(_causes(last.auto))
    return "\n\n".join("\n".join(lines) for lines in parts)


def _verdict(comparison: Comparison) -> list[str]:
    found = verdict(comparison)
    rows = [["", "step ms", "Bucketline's gain"], ["Bucketline", _time(found.step), ""]]
    for name, step in comparison.rivals.by_name.items():
        rows.append([name, _time(step), _gain(step, found.step)])
    ranks = _text.count(comparison.network.ranks, "rank")
    advice = f"Write: {found.line}" if found.line else "Keep DistributedDataParallel(model)."
    return [f"On {ranks}, {_ANSWERS[found.answer]}.", *_text.table(rows), advice]


def _conditions(comparisons: Sequence[Comparison], setup: Setup) -> list[str]:
    workload = setup.workload
    notes = (note for each in comparisons for note in setup.notes(each.network.ranks))
    return [
        f"{workload.model}: {_text.size(workload.bytes)} of gradients in {len(workload.buckets):,} "
        f"{'layers' if workload.forward_by_bucket else 'buckets'}; forward "
        f"{_time(workload.forward)} ms, backward {_time(workload.backward)} ms" + _rest(workload),
        *_packing(workload, comparisons[-1].network),
        f"Compute times are {setup.compute_times}",
        f"Simulated on {setup.conditions}",
        *dict.fromkeys(notes),
    ]


def _packing(workload: Workload, network: Network) -> list[str]:
    if workload.packed is None or not network.packs:
        return []
    return [f"Lossless coding leaves {_text.size(workload.packed)} of one rank's gradients"]


def _rest(workload: Workload) -> str:
    update = min(workload.update, workload.rest)
    parts = {"accumulation": workload.accumulation, "update": update}
    parts["other" if update else "update and other"] = workload.rest - update
    return "".join(f", {name} {_time(seconds)} ms" for name, seconds in parts.items() if seconds)


def _what_ifs(comparison: Comparison) -> list[str]:
    def row(options: Options, step: float) -> list[str]:
        gain = _gain(comparison.rivals.stock, step)
        kind = "stale" if options.staleness else "exact" if options.is_exact else "rounded"
        return [options.written_after(DEFAULTS) or "none", _time(step), gain, kind]

    steps = {comparison.options: comparison.auto.step, **comparison.alternatives}
    rows = [["options", "step ms", "gain over stock DDP", "gradients"]]
    lines = _text.table(rows + [row(*each) for each in steps.items()])
    if comparison.removal:
        change = comparison.removal.options.written_after(comparison.options)
        lines.append(f"An option changes the gradients and gains nothing. Turn it off: {change}")
    return lines


def _causes(auto: Prediction) -> list[str]:
    path = ", ".join(f"{kind} {_time(seconds)} ms" for kind, seconds in _merged(auto))
    lines = [f"Critical path: {path or 'empty'}", f"Bottleneck: {auto.bottleneck}"]
    if auto.hidden:
        lines.append(f"Hidden behind the next step: {_time(auto.hidden)} ms of all-gathers")
    return lines


def _merged(auto: Prediction) -> list[tuple[str, float]]:
    """Each kind once, since deferred groups make them alternate many times."""
    seconds: dict[str, float] = {}
    for kind, part in auto.critical_path:
        seconds[kind] = seconds.get(kind, 0.0) + part
    return list(seconds.items())


def _bounds(auto: Prediction) -> dict[str, float]:
    return {"hook bound": auto.hook_bound, "forward bound": auto.forward_bound, "limit": auto.limit}


def _scaling(comparisons: Sequence[Comparison]) -> list[str]:
    rows = [["ranks", *comparisons[0].predictions, *_bounds(comparisons[0].auto), "efficiency"]]
    for each in comparisons:
        steps = [prediction.step for prediction in each.predictions.values()]
        times = map(_time, (*steps, *_bounds(each.auto).values()))
        rows.append([f"{each.network.ranks:,}", *times, f"{each.auto.efficiency:.0%}"])
    return _text.table(rows)


def _plans(comparison: Comparison) -> list[str]:
    rows = [["plan", "step ms", "exposed ms", "efficiency", "collectives"]]
    for name, each in comparison.predictions.items():
        times = _time(each.step), _time(each.exposed)
        rows.append([name, *times, f"{each.efficiency:.0%}", f"{each.collectives:,}"])
    auto = comparison.auto
    for name, step in _bounds(auto).items():
        rows.append([name, _time(step), _time(step - auto.compute), "", ""])
    return _text.table(rows)


def _groups(comparison: Comparison) -> list[str]:
    buckets, plan = comparison.workload.buckets, comparison.plans["auto"]
    groups = plan.groups
    rows = [["leaves after", "at ms", "size", "lane", "algorithm"] + ["deferred"] * plan.defers]
    for group in groups[:_GROUPS_LISTED]:
        last, size = buckets[group.buckets[-1]], _text.size(group.bytes(buckets))
        rows.append([last.name, _time(last.ready), size, str(group.lane), group.algorithm])
        rows[-1] += [f"{group.deferred:.0%}"] * plan.defers
    left_out = len(groups) - _GROUPS_LISTED
    return _text.table(rows) + [f"  and {left_out:,} more, which --json lists"] * (left_out > 0)


def _gain(theirs: float, ours: float) -> str:
    return f"{theirs / ours if ours else 1:.2f}x"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"
