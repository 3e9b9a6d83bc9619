"""All use of torch's CUDA streams and events. The tests run it over a stand-in for CUDA."""

import contextlib
import functools
from typing import TypeAlias

import torch
from torch import cuda

Stream: TypeAlias = cuda.Stream
Event: TypeAlias = cuda.Event

_GPU = "cuda"
_STREAMS_IN_A_POOL = 32


def is_gpu(device: torch.device) -> bool:
    return device.type == _GPU


def kind_of(device: torch.device) -> str:
    """As profiles name it."""
    return "cuda" if is_gpu(device) else "cpu"


def current(device: torch.device) -> Stream:
    return cuda.current_stream(device)


def new(device: torch.device, priority: int = 0) -> Stream:
    return cuda.Stream(device, priority)


def using(stream: Stream) -> contextlib.AbstractContextManager[None]:
    return cuda.stream(stream)


def upload(stream: Stream, target: torch.Tensor, source: torch.Tensor) -> None:
    """Blocks until it is there. On a thread without a device, it still leaves GPU 0 alone."""
    with cuda.device(stream.device), using(stream):
        target.copy_(source)
        stream.synchronize()


def switch_to(stream: Stream) -> None:
    """For this thread, which also takes the stream's device."""
    cuda.set_stream(stream)


@functools.cache
def all_of(device: torch.device) -> frozenset[Stream]:
    """Torch hands out its streams in turn, from a fixed pool for each priority."""
    default = cuda.default_stream(device)
    least, greatest = default.priority_range()
    priorities = [*range(greatest, least + 1)] * _STREAMS_IN_A_POOL
    return frozenset([default, *(new(device, each) for each in priorities)])


def is_capturing() -> bool:
    return cuda.is_current_stream_capturing()


def has_captured_graph(device: torch.device) -> bool:
    """A capture uses torch's stream for captures, or else shows by its private memory pool."""
    if cuda.graph.default_capture_stream is not None:
        return True
    is_native = cuda.get_allocator_backend() == "native"  # the others keep no record
    return is_native and _has_private_pool(
        cuda.memory_stats_as_nested_dict(device)["num_device_alloc"]
    )


@functools.lru_cache(maxsize=1)
def _has_private_pool(allocations: int) -> bool:
    """A snapshot is slow, and shows a new pool only once there are more `allocations`."""
    segments = cuda.memory_snapshot(include_traces=False)
    return any(any(each["segment_pool_id"]) for each in segments)


def mark(device: torch.device) -> Event:
    """The present end of the current stream, to wait for or to time."""
    event = cuda.Event(enable_timing=True)
    event.record(current(device))
    return event


def devices_of_future(device: torch.device) -> list[int | str | torch.device] | None:
    """Without them, a future would not make the stream of whoever waits for it wait too."""
    return [device] if device.type == "cuda" else None
