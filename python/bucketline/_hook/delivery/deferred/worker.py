"""The thread that changes pending tensors, one job after another.

Python runs signal handlers and raises KeyboardInterrupt in the main thread only, so neither can
cut an update short. Autocast, inference mode and the tracers belong to the caller's thread too.
"""

import atexit
import functools
import gc
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from bucketline import _streams
from bucketline._comm.context import Work
from bucketline._hook.delivery.deferred import gpu
from bucketline._hook.delivery.deferred.torch_internals import without_torch_functions

_Result = TypeVar("_Result")
_Jobs = queue.SimpleQueue[Callable[[], object]]
_SECONDS_AT_EXIT = 5.0
_CPU = torch.device("cpu")


def run(
    job: Callable[[], _Result],
    device: torch.device = _CPU,
    after: Iterable[Work] = (),
    timeout: float = -1,
) -> _Result:
    """If the caller is interrupted, the job still ends. On a GPU it uses the caller's stream."""
    streams = gpu.current_streams(device)
    outcome: dict[str, Any] = {}
    has_ended = threading.Lock()
    has_ended.acquire()

    def run_and_tell() -> None:
        try:
            for stream in streams:
                _streams.switch_to(stream)
            outcome["result"] = _run_here(job, after)
        except BaseException as error:
            outcome["error"] = error
        has_ended.release()

    thread, jobs = _started(os.getpid())
    if threading.get_ident() == thread.ident or sys.is_finalizing():
        run_and_tell()
    else:
        jobs.put(run_and_tell)
    has_ended.acquire(timeout=timeout)
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome.get("result")  # type: ignore[return-value]


def run_in_background(job: Callable[[], object]) -> None:
    """For the host only. The job must not raise."""
    _started(os.getpid())[1].put(job)


def _run_here(job: Callable[[], _Result], after: Iterable[Work]) -> _Result:
    for work in after:
        work.wait()
    # A finalizer could otherwise read a tensor in the middle of its update.
    collects = gc.isenabled()
    gc.disable()
    try:
        with torch.no_grad(), without_torch_functions():
            return job()
    finally:
        if collects:
            gc.enable()


@functools.cache
def _started(process: int) -> tuple[threading.Thread, _Jobs]:
    def serve() -> None:
        while True:
            jobs.get()()

    jobs = _Jobs()
    thread = threading.Thread(target=serve, name="bucketline-update", daemon=True)
    thread.start()
    # Python must not shut down under an update that Ctrl-C left running.
    atexit.register(run, lambda: None, timeout=_SECONDS_AT_EXIT)
    return thread, jobs
