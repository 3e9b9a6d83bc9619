"""Rank 0's clock, as every rank can tell it from the messages that they exchange.

No rank ends an all-reduce before all have started it. So when a rank learns when rank 0 started
and ended one, it knows between which limits their clocks differ.
"""

import collections
import math
from collections.abc import Sequence

# Few enough that the clocks hardly drift apart meanwhile.
_KEPT_LIMITS = 8


class CommonClock:
    """Time 0 is when rank 0 started the first message."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._origin: float | None = None
        self._last: tuple[float, float] | None = None
        self._limits: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=_KEPT_LIMITS
        )

    def stamp(self) -> list[float]:
        """Rank 0's start and end of the last message, to be combined by "max" in the next."""
        if self._rank or self._last is None or self._origin is None:
            return [-math.inf, -math.inf]
        return [moment - self._origin for moment in self._last]

    def observe(self, stamp: Sequence[float], times: tuple[float, float]) -> None:
        """Takes a combined stamp, with the start and the end of its message on this rank."""
        if self._last is not None:
            self._limits.appendleft((stamp[0] - self._last[1], stamp[1] - self._last[0]))
        if self._origin is None:
            self._origin = times[0]
        self._last = times

    def offset(self) -> tuple[float, float]:
        """What to add to `time.monotonic()`, and by how much that can be wrong."""
        if self._rank == 0 and self._origin is not None:
            return -self._origin, 0.0
        low, high = self._limits[0]
        for older_low, older_high in self._limits:
            if older_low > high or older_high < low:
                break  # the clocks have drifted since
            low, high = max(low, older_low), min(high, older_high)
        return (low + high) / 2, (high - low) / 2
