"""The workload of a profile, from the recorded steps of all ranks.

Moments count from the end of the last wait for the gradients, which all ranks leave together. The
largest of each figure then describes the step as the slowest rank runs it.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from bucketline._hook.ddp.layout import Layout
from bucketline._hook.record.clock import Clock
from bucketline._hook.record.comparison import Figures
from bucketline._hook.record.recorder import Pass, StepRecord
from bucketline._planning import Workload

_UNKNOWN = -math.inf  # as on a rank that has joined


def own_figures(
    clock: Clock, steps: Sequence[StepRecord], layout: Layout, packed: Mapping[int, int]
) -> Figures:
    """Those named "-..." are negated, since their least over the ranks counts."""
    steps = [step for step in steps if len(step.ready) == len(layout)]
    keys = [(index, key) for index, bucket in enumerate(layout) for key in bucket.key]

    def early(index: int, key: int) -> Iterable[float]:
        seen = (step for step in steps if key in step.ready_by_parameter)
        return (max(0.0, clock.seconds(s.ready_by_parameter[key], s.ready[index])) for s in seen)

    moments = [_moments(clock, step) for step in steps]
    first_uses = [_first_uses(clock, step, layout) for step in steps]
    return {
        "moments": [_median(row[at] for row in moments) for at in range(4 + len(layout))],
        "early": [_median(early(index, key)) for index, key in keys],
        "packed": [packed.get(key, _UNKNOWN) for _, key in keys],
        # An average of two steps would be meaningless if the bucket could wait in only one.
        "-needed": [
            statistics.median_high([-row[at] for row in first_uses] or [_UNKNOWN])
            for at in range(len(layout))
        ],
        "-optimizer": [
            _median(
                -sum(itertools.starmap(clock.seconds, s.deferral.optimizer_steps)) for s in steps
            )
        ],
    }


def timed_workload(untimed: Workload, largest: Figures, *, overlap_forward: bool) -> Workload:
    update, *moments = (max(0.0, each) for each in largest["moments"])
    # Moments marked on different streams of a GPU need not be in order.
    rest, forward_end, backward_start, *ready = itertools.accumulate(moments, max)
    forward, by_parameter = (
        forward_end - rest,
        zip(largest["early"], largest["packed"], strict=True),
    )
    buckets = []
    for bucket, end, negated in zip(untimed.buckets, ready, largest["-needed"], strict=True):
        parameters = tuple(
            dataclasses.replace(
                each, early=early if early >= 0 else None, packed=int(size) if size >= 0 else None
            )
            for each, (early, size) in zip(bucket.parameters, by_parameter, strict=False)
        )
        needed = min(-negated, forward) if _UNKNOWN < negated <= 0 else None
        buckets.append(
            dataclasses.replace(
                bucket, parameters=parameters, ready=end - backward_start, needed=needed
            )
        )
    if overlap_forward:  # only the optimizer's own time can move into the next forward pass
        update = -largest["-optimizer"][0]
    return Workload(
        untimed.model,
        tuple(buckets),
        forward=forward,
        rest=rest,
        update=min(update, rest),
        accumulation=backward_start - forward_end,
    )


def _median(values: Iterable[float]) -> float:
    return statistics.median([*values] or [_UNKNOWN])


def _moments(clock: Clock, step: StepRecord) -> list[float]:
    """The ends of the update, of the rest and of the first forward pass, then those of backward."""
    first = step.passes[0] if step.passes else Pass(step.start, step.start)
    updated = step.updated or step.start
    marks = [updated, first.start, first.forward_end, step.backward_start, *step.ready]
    # What autograd does after the last bucket counts towards the rest of the step.
    tail = max(0.0, clock.seconds(marks[-1], step.backward_end))
    update, *others = (tail + max(0.0, clock.seconds(step.start, mark)) for mark in marks)
    return [0.0 if step.updated is None else update, *others]


def _first_uses(clock: Clock, step: StepRecord, layout: Layout) -> list[float]:
    """When the forward pass first needed each bucket. It is negative if one cannot be deferred."""
    if step.deferral.first_forward is None:
        return [-1.0] * len(layout)
    start, _, marks = step.deferral.first_forward
    return [
        min(
            max(0.0, clock.seconds(start, marks[key])) if key in marks else -1.0 for key in each.key
        )
        for each in layout
    ]
