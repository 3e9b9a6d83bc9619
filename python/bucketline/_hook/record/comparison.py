"""The message in which the ranks compare their latest steps."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from bucketline._hook.control import Control
from bucketline._hook.record.common_clock import CommonClock
from bucketline._hook.record.phases import breakdown
from bucketline._hook.record.recorder import Recorder, StepRecord
from bucketline._hook.record.stragglers import Stragglers

Figures = dict[str, Sequence[float]]

# The first waits for the last rank, and the third tells when rank 0 ran the second.
_MESSAGES_TO_SET_THE_CLOCK = 3


class RankComparison:
    """Each message also finds stragglers, and keeps the ranks' timelines on one clock."""

    def __init__(self, control: Control, recorder: Recorder) -> None:
        self._control, self._recorder = control, recorder
        context = control.context
        self.stragglers = Stragglers(context.rank, [each.hostname for each in context.locations])
        self.common_clock = CommonClock(context.rank)
        for _ in range(_MESSAGES_TO_SET_THE_CLOCK):
            self._start_message({})()

    def start(self, own: Figures, count: int, timed: Sequence[StepRecord]) -> Callable[[], Figures]:
        """The result waits for the largest of each figure over the ranks.

        `timed` are those of the last `count` steps whose times this rank can tell.
        """
        last = self._recorder.steps[-1]
        numbers = range(last.number + 1 - count, last.number + 1)
        steps = {s.number: breakdown(self._recorder.clock, s) for s in timed if s.number in numbers}
        answer = self._start_message({**own, "ranks": self.stragglers.figures(steps, numbers)})

        def result() -> Figures:
            largest = answer()
            self.stragglers.observe(largest["ranks"], numbers, is_stale=bool(last.staleness))
            return largest

        return result

    def _start_message(self, figures: Mapping[str, Sequence[float]]) -> Callable[[], Figures]:
        own = {**figures, "clock": self.common_clock.stamp()}
        answer = self._control.all_reduce_async([*itertools.chain(*own.values())], "max")

        def result() -> Figures:
            values = iter(answer.result())
            largest: Figures = {name: [next(values) for _ in each] for name, each in own.items()}
            if times := self._control.context.times_of(answer.work):
                self.common_clock.observe(largest["clock"], times)
            return largest

        return result
