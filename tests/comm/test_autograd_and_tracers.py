"""Autograd learns of an overwritten tensor as under Gloo, and no tracer leaves a call out."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from bucketline import Communicator
from ranks import run_ranks


def _autograd_notices(comm):
    def is_noticed(overwrite):
        saved, x = torch.ones(2), torch.ones(2, requires_grad=True)
        loss = (x * saved).sum()
        overwrite(saved)
        try:
            loss.backward()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)
        return False

    assert is_noticed(lambda saved: comm.all_gather(saved, torch.ones(1)))
    assert is_noticed(lambda saved: comm.all_gather(saved, torch.ones(1), async_op=True).wait())
    assert is_noticed(lambda saved: comm.reduce_scatter([saved], torch.ones(4)))
    assert is_noticed(lambda saved: comm.all_reduce([saved, torch.ones(1)]))
    assert is_noticed(lambda saved: comm.all_to_all(saved.chunk(2), torch.ones(2)))
    assert is_noticed(lambda saved: comm.gather(saved, torch.ones(1), 1)) == (comm.rank == 1)
    assert not is_noticed(lambda saved: comm.all_gather(torch.ones(4), saved))
    assert not is_noticed(comm.all_reduce)


def _tracers_refuse(comm):
    x = torch.ones(2)

    def summed(x):
        comm.all_reduce(y := x * 2)
        return y + 1

    def with_a_barrier(x):
        comm.barrier()
        return x + 1

    tracers = [make_fx, lambda function: make_fx(function, pre_dispatch=True)]
    if hasattr(torch.jit, "trace"):
        tracers.append(lambda function: lambda x: torch.jit.trace(function, x))
    for tracer in tracers:
        for function in (summed, with_a_barrier):
            with pytest.raises(RuntimeError, match="tracer is recording"):
                tracer(function)(x)
    for transform in (torch.vmap, torch.func.functionalize, torch.func.jacrev):
        with pytest.raises(TypeError, match="dense tensor"):
            transform(summed)(x)
    compiled = torch.compile(summed, backend="eager")
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert summed(x).tolist() == [5, 5]
    assert [compiled(x * scale)[0] for scale in (1, 2)] == [5, 9]


def _beside_autograd_and_tracers():
    with Communicator() as comm:
        _autograd_notices(comm)
        _tracers_refuse(comm)


def test_autograd_and_tracers():
    run_ranks(2, _beside_autograd_and_tracers)
