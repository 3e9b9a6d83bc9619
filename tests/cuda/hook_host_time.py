"""Measures the host's time in the hook for a step of GPT-2 small's parameters, on the stand-in.

It counts the training thread's time in all that torch calls of ours. That includes the
stand-in's bookkeeping in place of CUDA's and NCCL's own time, but nothing that a device would run.

Here the host also writes the gradients, 500 MB a step, so every call of the hook finds the caches
empty. A GPU's host does not. So the second figure has every tensor, and DDP's bucket sizes, shrunk
by the same factor, which leaves the hook the same buckets and calls.
"""

import functools
import statistics
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1]))

import bucketline
from bucketline import _streams
from bucketline._hook import state, wrapping
from bucketline._hook.hook import Hook
from bucketline._hook.receiver import Receiver
from python_on_stand_in import (
    controls,
    group_of,
    keep_stream_order,
    let_host_run_ahead,
    run_on_stand_in,
)

_WIDTH = 768
_BLOCK = [1, 1, 3 * _WIDTH, 3, _WIDTH, 1, 1, 1, 4 * _WIDTH, 4, 4 * _WIDTH, 1]
_ROWS = [50257, 1024, *_BLOCK * 12, 1, 1]  # of each parameter, in units of the width
_PLANNING_STEPS, _TURNS, _STEPS_A_TURN = 12, 4, 5
_spent = threading.local()
_rank_0_has_stepped = threading.Event()


class Parameters(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.all = nn.ParameterList(torch.zeros(rows * width) for rows in _ROWS)

    def forward(self):
        return functools.reduce(lambda total, each: total + each[0], self.all, 0)


def _timed(function):
    @functools.wraps(function)
    def timed(*arguments):
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            _spent.seconds += time.perf_counter() - start

    return timed


def _train(comm, shrunk):
    if comm.rank == 0:
        wrapping.comm_hook = _timed(state.comm_hook)
        wrapping.comm_hook._itself = wrapping.comm_hook
        for owner, name in ((Hook, "begin_forward"), (Hook, "end_forward"), (Receiver, "finish")):
            setattr(owner, name, _timed(getattr(owner, name)))
    keep_stream_order()
    comm.barrier()
    caps = {} if shrunk == 1 else {"bucket_cap_mb": 25 / shrunk}
    ddp = bucketline.wrap(Parameters(_WIDTH // shrunk), process_group=group_of(comm), **caps)

    def step():
        _spent.seconds = 0.0
        ddp.zero_grad()
        ddp().backward()
        return _spent.seconds

    for _ in range(_PLANNING_STEPS):
        step()
    comm.barrier()
    let_host_run_ahead()
    controls().stand_in_hold_devices_and_skip_their_work()
    times = []
    for _ in range(_TURNS):
        # The ranks are threads, and would take the GIL and the caches from each other. So rank 1
        # comes second, unless rank 0 has to wait for it, as it does once in ten steps.
        if comm.rank == 1:
            _rank_0_has_stepped.wait(3)
        times += [step() for _ in range(_STEPS_A_TURN)]
        if comm.rank == 0:
            _rank_0_has_stepped.set()
        ddp.process_group.barrier().wait()
        _rank_0_has_stepped.clear()
        _streams.current(torch.device("cpu")).synchronize()
        ddp.process_group.barrier().wait()
    controls().stand_in_let_devices_run()
    hook = bucketline.state_of(ddp)._hook
    hook.close()
    return statistics.median(times), len(hook.receiver.layout), len(hook.tuner.plan.groups)


if __name__ == "__main__":
    for name, shrunk in {"full size": 1, "shrunk 768 times": _WIDTH}.items():
        seconds, buckets, groups = run_on_stand_in(2, functools.partial(_train, shrunk=shrunk))[0]
        print(f"{name}: {seconds * 1e3:.2f} ms a step, {buckets} buckets in {groups} groups")
