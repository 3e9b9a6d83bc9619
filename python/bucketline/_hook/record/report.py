"""What the hook tells the user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bucketline import _planning, _text
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.record.recorder import Recorder
from bucketline._planning import Plan, Prediction, Profile

_MOST_GROUPS_SHOWN = 12
_LEAST_SPEED_UP_SHOWN = 1.05
# A wait twice the predicted one, and longer by this share of the step, has another cause.
_UNEXPLAINED = 0.1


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
    _rows: Sequence[tuple[str, str]] = field(default=(), repr=False)  # that only people read

    def __str__(self) -> str:
        if self.plan is None:
            return f"Bucketline after {_text.count(self.steps, 'step')}: no plan yet"
        lanes = _text.count(len({group.lane for group in self.groups}), "lane")
        collectives = _text.count(self.collectives_per_step, "collective")
        measured, predicted = _ms(self.measured_step_ms), _ms(self.predicted_step_ms)
        rows = [
            ("plan", f"{self.plan}: {_text.count(len(self.groups), 'group')} on {lanes}"),
            ("step", f"{measured} measured, {predicted} predicted"),
            ("exposed", f"{_ms(self.exposed_ms)} a step spent waiting for gradients"),
            ("sent", f"{_text.size(self.bytes_per_step)} a step, in {collectives}"),
            ("bottleneck", self.bottleneck or "not known"),
            *self._rows,
        ]
        for options, step in self.step_ms_with.items():
            speed_up = (self.predicted_step_ms or step) / step
            if speed_up >= _LEAST_SPEED_UP_SHOWN:
                gain = f"{_ms(step)} predicted, {speed_up:.2f} times as fast"
                rows.append(("adding", f"{options}: {gain}"))
        for number, group in enumerate(self.groups[:_MOST_GROUPS_SHOWN]):
            more = len(group.parameters) - 1
            held = group.parameters[0] + (f" and {more} more" if more else "")
            how = f"{_text.size(group.bytes):>10}  lane {group.lane}  {group.algorithm:<16}"
            rows.append((f"group {number}", f"{how}  {held}"))
        if len(self.groups) > _MOST_GROUPS_SHOWN:
            rows.append(("", f"and {len(self.groups) - _MOST_GROUPS_SHOWN} more"))
        title = f"Bucketline after {_text.count(self.steps, 'step')}"
        return "\n".join([title, *(f"  {label:<12}{text}" for label, text in rows)])


class IdleReport(Report):
    def __str__(self) -> str:
        return "Bucketline is idle: one process without DDP has nothing to send"


def make_report(
    steps: int,
    recorder: Recorder,
    layout: Layout,
    running: Plan,
    profile: Profile | None,
    rows: Sequence[tuple[str, str]] = (),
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
    prediction, others = None, {}
    if profile is not None:
        prediction = _planning.predict(profile.workload, profile.network, plan)
        if prediction.wire_bound:
            others = _planning.what_would_help(profile.workload, profile.network, plan)
    return Report(
        steps=steps,
        plan=plan.name,
        groups=groups,
        predicted_step_ms=prediction.step * 1e3 if prediction else None,
        measured_step_ms=measured * 1e3 if measured else None,
        exposed_ms=exposed * 1e3 if measured else None,
        collectives_per_step=ran[-1].collectives if ran else len(groups),
        bytes_per_step=_planning.bytes_sent(plan, buckets),
        bottleneck=_bottleneck(prediction, measured, exposed) if prediction else None,
        step_ms_with={options: step * 1e3 for options, step in others.items()},
        _rows=rows,
    )


def _bottleneck(prediction: Prediction, step: float, wait: float) -> str:
    if wait <= max(2 * prediction.exposed, prediction.exposed + _UNEXPLAINED * step):
        return prediction.bottleneck
    return (
        f"waiting: it takes {wait / step:.0%} of this rank's step, far more than predicted; "
        "another rank is slower, or the host or the link is busier than when it was measured"
    )


def _ms(value: float | None) -> str:
    return "nothing" if value is None else f"{value:,.2f} ms"
