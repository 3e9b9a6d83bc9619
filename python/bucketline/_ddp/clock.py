"""Marks moments in a step, on the device that computes it."""

import time
from typing import Any, Protocol

import torch

# What `now` returns. Only the clock that made it can read it.
Mark = Any


class Clock(Protocol):
    def now(self) -> Mark: ...
    def seconds(self, earlier: Mark, later: Mark) -> float: ...


class _HostClock:
    def now(self) -> float:
        return time.monotonic()

    def seconds(self, earlier: float, later: float) -> float:
        return later - earlier


class _CudaClock:
    """Marking only queues an event on the current stream. Reading waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def seconds(self, earlier: torch.cuda.Event, later: torch.cuda.Event) -> float:
        earlier.synchronize()
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1e3


def clock_for(device: torch.device) -> Clock:
    return _CudaClock(device) if device.type == "cuda" else _HostClock()
