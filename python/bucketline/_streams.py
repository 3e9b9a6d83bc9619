"""All use of torch's CUDA streams and events. The tests run it over a stand-in for CUDA."""

import contextlib
import ctypes
import functools
import weakref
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


def make_all_wait(event: Event) -> None:
    """Later work on any stream of the current device waits, also on one that torch did not make."""
    driver, context = _driver(), ctypes.c_void_p()
    if not hasattr(driver, "cuCtxWaitEvent"):  # a driver from before CUDA 12.5
        event.synchronize()
        return
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if status := driver.cuCtxWaitEvent(context, ctypes.c_void_p(event.cuda_event)):
        raise RuntimeError(f"cuCtxWaitEvent failed with CUDA error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_capturing() -> bool:
    return cuda.is_current_stream_capturing()


def has_made_graph() -> bool:
    """Whether this process has ever made a `CUDAGraph`, however it was then captured."""
    return _has_had_instance(cuda.CUDAGraph)


def _has_had_instance(kind: type) -> bool:
    """At a subclass's first instance, pybind11 gives it a weak reference with a nameless callback.

    Torch itself keeps no record of a graph that allocates nothing.
    """
    callbacks = (each.__callback__ for each in weakref.getweakrefs(kind))
    is_watched = any(getattr(each, "__name__", None) == "" for each in callbacks)
    return is_watched or any(map(_has_had_instance, kind.__subclasses__()))


def mark(device: torch.device) -> Event:
    """The present end of the current stream, to wait for or to time."""
    event = cuda.Event(enable_timing=True)
    event.record(current(device))
    return event


def devices_of_future(device: torch.device) -> list[int | str | torch.device] | None:
    """Without them, a future would not make the stream of whoever waits for it wait too."""
    return [device] if device.type == "cuda" else None
