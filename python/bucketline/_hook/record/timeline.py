"""Recorded steps as the events of a timeline."""

from collections.abc import Iterator

from bucketline._hook.record.recorder import Recorder
from bucketline._planning import COMPUTE_TRACK, Event, lane_track

_KINDS = {"both": "all-reduce", "first": "reduce-scatter", "second": "all-gather"}


def events(recorder: Recorder, rank: int) -> Iterator[Event]:
    """Times count from the start of the first step that was timed."""
    steps = [step for step in recorder.steps if step.start is not None]
    lane_free_at: dict[int, float] = {}
    for step in steps:
        origin = steps[0].start
        marks = [
            step.start,
            *(step.forward or (step.start, step.start)),
            step.backward_end,
            step.end,
        ]
        moments = [recorder.clock.seconds(origin, mark) for mark in marks]
        for at, kind in enumerate(("update", "forward", "backward", "wait")):
            if moments[at + 1] > moments[at]:
                number = step.number - 1 if kind == "update" else step.number
                yield Event(kind, COMPUTE_TRACK, moments[at], moments[at + 1], number, rank)

        for update in step.deferral.late_updates:
            start, arrival, end = (recorder.clock.seconds(origin, mark) for mark in update)
            yield Event("wait", COMPUTE_TRACK, start, arrival, step.number - 1, rank)
            yield Event("update", COMPUTE_TRACK, arrival, end, step.number - 1, rank)

        timed = [
            (each.times, each.group, each.bytes, each.half) for each in step.transfers if each.times
        ]
        for (start, end), group, size, half in sorted(timed, key=lambda each: each[0][1]):
            # A blocking call is timed from outside, with its wait for the lane.
            start = max(start - origin, lane_free_at.get(group.lane, 0.0))
            end = lane_free_at[group.lane] = max(start, end - origin)
            details: dict[str, str | int] = {
                "bytes": size,
                "algorithm": group.algorithm,
                "buckets": len(group.buckets),
            }
            yield Event(
                _KINDS[half], lane_track(group.lane), start, end, step.number, rank, "", details
            )
