"""What the report says of `overlap_forward`."""

import collections
import statistics
from collections.abc import Sequence

from bucketline import _text
from bucketline._hook.delivery import NO_GAIN
from bucketline._hook.record.recorder import Recorder, StepRecord
from bucketline._planning import Plan

_MOST_CAUSES_SHOWN = 3


def overlap_rows(
    recorder: Recorder, plan: Plan, reason_not_to_defer: str | None
) -> list[tuple[str, str]]:
    """How much was hidden, and what forced a wait in which line of the user's code."""
    rows = [("overlap", _summary(recorder, plan, reason_not_to_defer))]
    forced = collections.Counter(
        (each.cause, each.place)
        for step in recorder.steps
        for each in step.deferral.forced_waits[:1]
    )
    for (cause, place), count in forced.most_common(_MOST_CAUSES_SHOWN):
        steps = f"{count} of the last {_text.count(len(recorder.steps), 'step')}"
        rows.append(("waited for", f"{cause}, at {place}, in {steps}"))
    return rows


def _summary(recorder: Recorder, plan: Plan, reason_not_to_defer: str | None) -> str:
    if reason_not_to_defer is not None:
        return f"off, because {reason_not_to_defer}"
    if not plan.defers:
        return f"nothing is deferred, because {NO_GAIN}"
    groups = _text.count(sum(bool(group.deferred) for group in plan.groups), "group")
    # A step waits for the groups of the step before.
    steps = recorder.under(plan)
    if len(steps) < 2:
        return f"{groups} deferred"
    waited = statistics.median(map(recorder.late_wait, steps[1:])) * 1e3
    if not (gathering := _gathering(steps) * 1e3):
        return f"{groups} deferred; each step waits {waited:,.2f} ms for their all-gathers"
    hidden = max(0.0, gathering - waited)
    return f"{groups} deferred, which hides {hidden:,.2f} of {gathering:,.2f} ms of all-gathers"


def _gathering(steps: Sequence[StepRecord]) -> float:
    """How long the all-gathers run after a backward pass. Only the host measures that."""
    ends = [[each.times[1] - step.end for each in step.calls if each.times] for step in steps[:-1]]
    return float(statistics.median(max([0.0, *each]) for each in ends))
