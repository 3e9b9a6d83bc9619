"""A rank's side of a race. It also runs in the MPIs' environments, so it needs no torch."""

import json
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Case = dict[str, Any]


class Trial(NamedTuple):
    call: Callable[[], object]
    barrier: Callable[[], object]
    is_right: Callable[[], bool]  # fills the buffer, makes one call and checks its result


class Arena:
    """Every contender gets the same kind of buffer: aligned, touched, and in ordinary pages."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> np.ndarray:
        if len(self._memory) < nbytes:
            spacious = np.ones(nbytes + 64, np.uint8)
            self._memory = spacious[-spacious.ctypes.data % 64 :][:nbytes]
        return self._memory[:nbytes]


def serve(path: str, rank: int, prepare: Callable[[Case], Trial]) -> None:
    """Times the cases that its team is sent. In between, the rank sleeps on its socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        stream = connection.makefile("rw")
        print(rank, file=stream, flush=True)
        for line in stream:
            case = json.loads(line)
            call, barrier, is_right = prepare(case)
            right = is_right() if case["check"] else True
            # The cores and caches have been idle, or another contender's.
            for _ in range(case["calls"] // 2):
                call()
            barrier()
            start, processor_start = time.perf_counter(), time.process_time()
            for _ in range(case["calls"]):
                call()
            seconds = (time.perf_counter() - start) / case["calls"]
            processor = (time.process_time() - processor_start) / case["calls"]
            barrier()
            print(json.dumps([seconds, processor, right]), file=stream, flush=True)
