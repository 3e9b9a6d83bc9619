"""Marks moments in a step, on the device that computes it."""

import time
from typing import Any

import torch

from bucketline import _streams

# What `now` returns. Only the clock that made it can read it.
Mark = Any


class Clock:
    """The host's clock, whose marks are all in the past."""

    def now(self) -> Mark:
        return time.monotonic()

    def has_reached(self, mark: Mark) -> bool:
        return True

    def reach(self, mark: Mark) -> None:
        """Blocks until the device has got to the mark."""

    def seconds(self, earlier: Mark, later: Mark) -> float:
        return float(later - earlier)


class _CudaClock(Clock):
    """Marking only queues an event on the current stream. Reading waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def now(self) -> _streams.Event:
        return _streams.mark(self._device)

    def has_reached(self, mark: _streams.Event) -> bool:
        return bool(mark.query())

    def reach(self, mark: _streams.Event) -> None:
        mark.synchronize()

    def seconds(self, earlier: _streams.Event, later: _streams.Event) -> float:
        earlier.synchronize()
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1e3


def clock_for(device: torch.device) -> Clock:
    return _CudaClock(device) if _streams.is_gpu(device) else Clock()
