"""The report in words."""

from collections.abc import Iterator, Sequence

from bucketline import _text
from bucketline._hook.report.advice import Advice
from bucketline._hook.report.fields import GroupReport, Report, Row

_MOST_GROUPS_SHOWN = 12


def summary_rows(report: Report, has_settled: bool, unpacked_bytes: int | None) -> list[Row]:
    """`unpacked_bytes` is what the wire would carry without lossless coding."""
    lanes = _text.count(len({group.lane for group in report.groups}), "lane")
    plan = f"{report.plan}: {_text.count(len(report.groups), 'group')} on {lanes}"
    if not has_settled and report.predicted_step_ms is None:
        plan = "still profiling, which takes about 8 steps"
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
    if report.wire_bytes_per_step and unpacked_bytes:
        wire = f"{_text.size(report.wire_bytes_per_step)} a step to other hosts"
        if (gain := unpacked_bytes / report.wire_bytes_per_step) >= 1.005:
            wire += f", {gain:.2f} times fewer bytes than without lossless coding"
        rows.append(("wire", wire))
    rows.append(("bottleneck", report.bottleneck or ""))
    return [row for row in rows if row[1]]


def advice_rows(advice: Sequence[Advice]) -> Iterator[Row]:
    for arguments, step, gain, gradients in advice:
        outcome = f"{_ms(step * 1e3)} predicted, {gain:.2f} times as fast, {gradients} gradients"
        yield "what if", f"{arguments}: {outcome}"


def group_rows(groups: Sequence[GroupReport]) -> Iterator[Row]:
    for number, group in enumerate(groups[:_MOST_GROUPS_SHOWN]):
        more = len(group.parameters) - 1
        held = group.parameters[0] + (f" and {more} more" if more else "")
        how = f"{_text.size(group.bytes):>10}  lane {group.lane}  {group.algorithm:<16}"
        yield f"group {number}", f"{how}  {held}"
    if len(groups) > _MOST_GROUPS_SHOWN:
        yield "", f"and {len(groups) - _MOST_GROUPS_SHOWN} more"


def _ms(value: float) -> str:
    return f"{value:,.2f} ms"
