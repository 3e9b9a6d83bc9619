"""What the hook tells the user."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bucketline import _planning, _text
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.record import diagnosis
from bucketline._hook.record.advice import COARSE_BUCKETS, Advice, compute_scale
from bucketline._hook.record.recorder import Recorder
from bucketline._hook.record.stragglers import Stragglers, describe
from bucketline._planning import Plan, Prediction, Profile

_MOST_GROUPS_SHOWN = 12

Row = tuple[str, str]


@dataclass(frozen=True)
class GroupReport:
    parameters: tuple[str, ...]
    bytes: int  # before compression
    lane: int
    algorithm: str


@dataclass(frozen=True)
class Report:
    """One rank's view of training. A figure that is not known yet is None."""

    steps: int = 0
    plan: str | None = None
    groups: tuple[GroupReport, ...] = ()
    predicted_step_ms: float | None = None
    measured_step_ms: float | None = None
    exposed_ms: float | None = None
    collectives_per_step: int = 0
    bytes_per_step: int = 0
    bottleneck: str | None = None
    step_ms_with: Mapping[str, float] = field(default_factory=dict)
    slow_ranks: tuple[int, ...] = ()
    _rows: Sequence[Row] = field(default=(), repr=False)  # that only people read

    def __str__(self) -> str:
        title = f"Bucketline after {_text.count(self.steps, 'step')}"
        if self.plan is None:
            return f"{title}: still profiling, so no plan yet"
        return "\n".join([title, *(f"  {label:<12}{text}" for label, text in self._rows)])


class IdleReport(Report):
    def __str__(self) -> str:
        return "Bucketline is idle: one process without DDP has nothing to send"


def make_report(
    steps: int,
    recorder: Recorder,
    layout: Layout,
    stragglers: Stragglers,
    running: Plan,
    profile: Profile | None,
    *,
    has_settled: bool,
    advise: Callable[[Profile, float], Sequence[Advice]],
    further_rows: Sequence[Row] = (),
) -> Report:
    """Describes the profile's plan, or until there is one the plan that is `running`."""
    if not layout:
        return Report(steps)
    plan = running if profile is None else profile.plan
    buckets = [contents.describe() for contents in layout]
    groups = tuple(
        GroupReport(
            tuple(name for index in group.buckets for name in layout[index].names),
            group.bytes(buckets),
            group.lane,
            group.algorithm,
        )
        for group in plan.groups
    )
    ran = recorder.under(plan)
    measured, exposed = recorder.typical(ran)
    prediction = _planning.predict(profile.workload, profile.network, plan) if profile else None
    is_held = diagnosis.is_held_by_a_straggler(stragglers)
    since, bottleneck = ran[0].number if ran else steps, None
    advice: Sequence[Advice] = ()
    # Options could only hide what a straggler costs, and an old profile no longer tells.
    if profile and prediction and has_settled and not is_held:
        wait = stragglers.least_wait if stragglers.since >= since else exposed
        advice = advise(profile, compute_scale(prediction, measured, wait))
        prediction = _blaming_buckets(prediction, advice)
    if prediction or has_settled or is_held:
        bottleneck = diagnosis.bottleneck(prediction, measured, exposed, stragglers, since)
    report = Report(
        steps=steps,
        plan=plan.name,
        groups=groups,
        predicted_step_ms=prediction.step * 1e3 if prediction else None,
        measured_step_ms=measured * 1e3 if measured else None,
        exposed_ms=exposed * 1e3 if measured else None,
        collectives_per_step=ran[-1].collectives if ran else len(groups),
        bytes_per_step=_planning.bytes_sent(plan, buckets),
        bottleneck=bottleneck,
        step_ms_with={each.arguments: each.step * 1e3 for each in advice},
        slow_ranks=tuple(each.rank for each in stragglers.named),
    )
    rows = _summary(report, has_settled)
    if stragglers.named and not is_held:
        rows.append(("straggler", describe(stragglers.named)))
    rows += [*further_rows, *_advice_rows(advice)]
    if prediction or has_settled:
        rows += _group_rows(groups)
    return replace(report, _rows=rows)


def _blaming_buckets(prediction: Prediction, advice: Sequence[Advice]) -> Prediction:
    for each in advice:
        saved = prediction.step * (1 - 1 / each.gain)
        if each.label == COARSE_BUCKETS and saved > prediction.exposed / 3:
            cause = f"coarse buckets: they make gradients leave late, so pass DDP {each.arguments}"
            return replace(prediction, bottleneck=cause)
    return prediction


def _summary(report: Report, has_settled: bool) -> list[Row]:
    lanes = _text.count(len({group.lane for group in report.groups}), "lane")
    plan = f"{report.plan}: {_text.count(len(report.groups), 'group')} on {lanes}"
    if not has_settled and report.predicted_step_ms is None:
        plan = "still profiling, which takes about 10 steps; until then steps can be slower"
    elif not has_settled:
        plan += "; profiling again, since the step times have changed"
    times = {"measured": report.measured_step_ms, "predicted": report.predicted_step_ms}
    collectives = _text.count(report.collectives_per_step, "collective")
    rows = [
        ("plan", plan),
        ("step", ", ".join(f"{_ms(ms)} {how}" for how, ms in times.items() if ms is not None)),
    ]
    if report.exposed_ms is not None:
        rows.append(("exposed", f"{_ms(report.exposed_ms)} a step spent waiting for gradients"))
    rows.append(("sent", f"{_text.size(report.bytes_per_step)} a step, in {collectives}"))
    rows.append(("bottleneck", report.bottleneck or ""))
    return [row for row in rows if row[1]]


def _advice_rows(advice: Sequence[Advice]) -> Iterator[Row]:
    for label, arguments, step, gain, remark in advice:
        if remark:
            yield label, remark
        outcome = f"{_ms(step * 1e3)} predicted, {gain:.2f} times as fast"
        yield "" if remark else label, f"{arguments}: {outcome}"


def _group_rows(groups: Sequence[GroupReport]) -> Iterator[Row]:
    for number, group in enumerate(groups[:_MOST_GROUPS_SHOWN]):
        more = len(group.parameters) - 1
        held = group.parameters[0] + (f" and {more} more" if more else "")
        how = f"{_text.size(group.bytes):>10}  lane {group.lane}  {group.algorithm:<16}"
        yield f"group {number}", f"{how}  {held}"
    if len(groups) > _MOST_GROUPS_SHOWN:
        yield "", f"and {len(groups) - _MOST_GROUPS_SHOWN} more"


def _ms(value: float) -> str:
    return f"{value:,.2f} ms"
