"""What compute and sending lose to each other, from steps with and without overlap."""

import statistics
from collections.abc import Sequence

from bucketline._hook.record.recorder import StepRecord


def losses(
    alone: Sequence[StepRecord], beside: Sequence[StepRecord], sending: float
) -> list[float]:
    """The backward pass, its overlap with sending, and the time that each lost to the other."""
    # A backward pass that computes varies by more than a fast all-reduce takes, but the time it
    # spends off the processor does not. Only the whole shows the effect on the caches.
    delays = [
        statistics.median(map(measure, beside)) - statistics.median(map(measure, alone))
        for measure in (backward_seconds, _off_processor)
    ]
    overlaps, totals = zip(*map(_time_in_flight, beside), strict=True)
    return [
        statistics.median(map(backward_seconds, alone)),
        statistics.median(overlaps),
        max(delays),
        statistics.median(totals) - sending,
    ]


def backward_seconds(step: StepRecord) -> float:
    return float(step.backward_end - step.backward_start) - step.submitting


def _off_processor(step: StepRecord) -> float:
    return backward_seconds(step) - step.processor


def _time_in_flight(step: StepRecord) -> tuple[float, float]:
    """How long any all-reduce was running: during the backward pass, and in all."""
    overlap = total = 0.0
    reached = step.start
    for start, end in sorted(each.times for each in step.transfers if each.times):
        start, reached = max(start, reached), max(end, reached)
        overlap += max(0.0, min(reached, step.backward_end) - start)
        total += reached - start
    return overlap, total
