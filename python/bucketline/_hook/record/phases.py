"""What one recorded step spent its time on."""

from collections.abc import Iterator
from typing import NamedTuple

from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import StepRecord


class Phase(NamedTuple):
    kind: str
    start: Mark
    end: Mark


class Breakdown(NamedTuple):
    """In seconds. Together they make up the step."""

    outside: float  # of forward and backward
    passes: float
    wait: float


def phases(step: StepRecord) -> Iterator[Phase]:
    """The phases have no gaps. The first is the update for the step before."""
    borders = [] if step.updated is None else [("update", step.updated)]
    for each in step.passes:
        borders += [("other", each.start), ("forward", each.forward_end)]
        if each.end is not None:
            borders.append(("backward", each.end))
    if step.passes and step.passes[-1].end is not None:
        borders.pop()
    start = step.start
    for kind, end in (*borders, ("backward", step.backward_end), ("wait", step.end)):
        yield Phase(kind, start, end)
        start = end


def breakdown(clock: Clock, step: StepRecord) -> Breakdown:
    seconds = dict.fromkeys(("update", "other", "forward", "backward", "wait"), 0.0)
    for kind, start, end in phases(step):
        seconds[kind] += clock.seconds(start, end)
    for update in step.deferral.late_updates:
        is_early = not step.passes or clock.seconds(update.start, step.passes[0].start) > 0
        waited = clock.seconds(update.start, update.arrival)
        seconds["other" if is_early else "forward"] -= waited
        seconds["wait"] += waited
    outside = seconds["update"] + seconds["other"]
    return Breakdown(outside, seconds["forward"] + seconds["backward"], seconds["wait"])
