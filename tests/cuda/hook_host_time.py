"""Measures the host's time in the hook for a step of GPT-2 small's parameters, on the stand-in.

    .venv/bin/python tests/cuda/hook_host_time.py [BUCKET_CAP_MB]

It counts the training thread's processor time in all that torch calls of ours. That includes the
stand-in's bookkeeping in place of CUDA's and NCCL's own time, but nothing that a device would run.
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
_STEPS, _FIRST_COUNTED = 34, 12
_spent = threading.local()


class Parameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.ParameterList(torch.zeros(rows * _WIDTH) for rows in _ROWS)

    def forward(self):
        return functools.reduce(lambda total, each: total + each[0], self.all, 0)


def _timed(function):
    @functools.wraps(function)
    def timed(*arguments):
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            _spent.seconds += time.thread_time() - start

    return timed


def _train(comm, cap):
    if comm.rank == 0:
        wrapping.comm_hook = _timed(state.comm_hook)
        for name in ("begin_forward", "end_forward", "_finish_or_abort"):
            setattr(Hook, name, _timed(getattr(Hook, name)))
    keep_stream_order()
    comm.barrier()
    ddp = bucketline.wrap(Parameters(), process_group=group_of(comm), bucket_cap_mb=cap)
    hook, steps = bucketline.state_of(ddp)._hook, []
    for step in range(_STEPS):
        if step == _FIRST_COUNTED:
            let_host_run_ahead()
            controls().stand_in_hold_devices_and_skip_their_work()
        _spent.seconds = 0.0
        ddp.zero_grad()
        ddp().backward()
        steps.append(_spent.seconds)
        _streams.current(torch.device("cpu")).synchronize()
    controls().stand_in_let_devices_run()
    hook.close()
    return statistics.median(steps[_FIRST_COUNTED:]), len(hook.layout), len(hook.tuner.plan.groups)


if __name__ == "__main__":
    body = functools.partial(_train, cap=float(sys.argv[1]) if sys.argv[1:] else None)
    seconds, buckets, groups = run_on_stand_in(2, body)[0]
    print(f"{seconds * 1e3:.2f} ms a step, for {buckets} buckets in {groups} groups")
