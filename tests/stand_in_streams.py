"""The part of `torch.cuda` that `bucketline._streams` uses, over the stand-in's runtime."""

import contextlib
import ctypes
import functools
import itertools

import torch

from cuda_build import PROGRAMS, built

_NOT_READY = 600
_HANDLE = ctypes.c_void_p
_POOL = range(8)  # torch hands out pooled streams too
_TURNS = itertools.cycle(_POOL)


class CUDAGraph(torch._C.Graph):
    """Derived from a class of pybind11's, as torch's is."""


@functools.cache
def controls():
    """The functions of stand_in_controls.cpp."""
    library = ctypes.CDLL(built(PROGRAMS, "_cuda*.so"))
    library.stand_in_current_stream.restype = library.stand_in_function.restype = _HANDLE
    return library


@functools.cache
def _function(name):
    return ctypes.CFUNCTYPE(ctypes.c_int)(controls().stand_in_function(name.encode()))


def _call(name, *arguments):
    status = _function(name)(*arguments)
    if status not in (0, _NOT_READY):
        raise RuntimeError(f"{name} failed with status {status}")
    return status == 0


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed, self.handle = enable_timing, _HANDLE()
        _call("cudaEventCreateWithFlags", ctypes.byref(self.handle), 0)
        self._destroy = _function("cudaEventDestroy")

    def __del__(self):
        self._destroy(self.handle)

    @property
    def cuda_event(self):
        return self.handle.value

    def record(self, stream=None):
        _call("cudaEventRecord", self.handle, (stream or current_stream()).handle)

    def query(self):
        return _call("cudaEventQuery", self.handle)

    def synchronize(self):
        _call("cudaEventSynchronize", self.handle)

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed
        milliseconds = ctypes.c_float()
        ready = _call("cudaEventElapsedTime", ctypes.byref(milliseconds), self.handle, end.handle)
        assert ready, "torch raises unless both events have been reached"
        return milliseconds.value


@functools.cache
def _pooled_stream(number):
    _call("cudaStreamCreate", ctypes.byref(handle := _HANDLE()))
    return handle


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None, priority=0, handle=None):
        self.handle = _pooled_stream(next(_TURNS)) if handle is None else _HANDLE(handle)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.handle.value == other.handle.value

    def __hash__(self):
        return self.handle.value

    def wait_event(self, event):
        _call("cudaStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        (event := Event()).record(other)
        self.wait_event(event)

    def synchronize(self):
        _call("cudaStreamSynchronize", self.handle)


device = contextlib.nullcontext


def current_stream(device=None):
    return Stream(handle=controls().stand_in_current_stream())


def set_stream(chosen):
    controls().stand_in_use_stream(chosen.handle)


def is_current_stream_capturing():
    return False


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen)
    try:
        yield
    finally:
        set_stream(before)


class Driver:
    """The two functions of libcuda that `_streams` calls."""

    def cuCtxGetCurrent(self, context):
        return 0

    def cuCtxWaitEvent(self, context, event):
        for handle in map(_pooled_stream, _POOL):
            _call("cudaStreamWaitEvent", handle, event, 0)
        return 0
