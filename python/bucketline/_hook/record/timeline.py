"""Recorded steps as the events of a timeline."""

import time
from collections.abc import Iterator

from bucketline._hook.record.phases import phases
from bucketline._hook.record.recorder import Recorder
from bucketline._planning import COMPUTE_TRACK, Event, lane_track

_KINDS = {"both": "all-reduce", "reduce_scatter": "reduce-scatter", "all_gather": "all-gather"}


def events(recorder: Recorder, rank: int, offset: float) -> Iterator[Event]:
    """Times are those of `time.monotonic()`, plus `offset`."""
    clock = recorder.clock
    # A GPU's marks tell only how far apart they are.
    clock.reach(anchor := clock.now())
    now = time.monotonic() + offset
    for step in [step for step in recorder.steps if step.start is not None]:
        number = step.number - 1
        for kind, *marks in phases(step):
            number = number if kind in ("update", "other") else step.number
            start, end = (now - clock.seconds(mark, anchor) for mark in marks)
            if end > start:
                yield Event(kind, COMPUTE_TRACK, start, end, number, rank)

        for update in step.deferral.late_updates:
            start, arrival, end = (now - clock.seconds(mark, anchor) for mark in update)
            yield Event("wait", COMPUTE_TRACK, start, arrival, step.number - 1, rank)
            yield Event("update", COMPUTE_TRACK, arrival, end, step.number - 1, rank)

        timed = [
            (each.times, each.group, each.bytes, each.half) for each in step.calls if each.times
        ]
        for (start, end), group, size, half in sorted(timed, key=lambda each: each[0][1]):
            start, end = start + offset, end + offset
            details: dict[str, str | int] = {
                "bytes": size,
                "algorithm": group.algorithm,
                "buckets": len(group.buckets),
            }
            yield Event(
                _KINDS[half], lane_track(group.lane), start, end, step.number, rank, "", details
            )
