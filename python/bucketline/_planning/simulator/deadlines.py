"""The link's time before each of several deadlines."""

import bisect
import itertools
from collections.abc import Iterable


class Deadlines:
    """Time is handed out as late as it can be, which leaves the most for every other deadline."""

    def __init__(self, deadlines: Iterable[float]) -> None:
        self._ends = sorted({deadline for deadline in deadlines if deadline > 0})
        self._free = [end - start for start, end in itertools.pairwise([0.0, *self._ends])]

    def room(self, deadline: float, wanted: float) -> float:
        """How much of `wanted` is still free before `deadline`."""
        found, index = 0.0, bisect.bisect_right(self._ends, deadline)
        while index and found < wanted:
            index -= 1
            found += self._free[index]
        return min(found, wanted)

    def take(self, deadline: float, seconds: float) -> None:
        stop = index = bisect.bisect_right(self._ends, deadline)
        while index and seconds >= self._free[index - 1]:
            index -= 1
            seconds -= self._free[index]
        if index:
            self._free[index - 1] -= seconds
        del self._ends[index:stop], self._free[index:stop]
