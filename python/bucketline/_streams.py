"""All use of torch's CUDA streams and events. The tests run it over a stand-in for CUDA."""

import contextlib
from typing import TypeAlias

import torch
from torch import cuda

Stream: TypeAlias = cuda.Stream
Event: TypeAlias = cuda.Event

_GPU = "cuda"


def is_gpu(device: torch.device) -> bool:
    return device.type == _GPU


def kind_of(device: torch.device) -> str:
    """As profiles name it."""
    return "cuda" if is_gpu(device) else "cpu"


def current(device: torch.device) -> Stream:
    return cuda.current_stream(device)


def using(stream: Stream) -> contextlib.AbstractContextManager[None]:
    return cuda.stream(stream)


def mark(device: torch.device) -> Event:
    """The present end of the current stream, to wait for or to time."""
    event = cuda.Event(enable_timing=True)
    event.record(current(device))
    return event


def devices_of_future(device: torch.device) -> list[int | str | torch.device] | None:
    """Without them, a future would not make the stream of whoever waits for it wait too."""
    return [device] if device.type == "cuda" else None
