"""Bad arguments raise before anything is sent, and the communicator stays usable."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline import Communicator
from ranks import run_ranks


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def _bad_calls(comm):
    x = torch.ones(8)
    wrapper = torch.Tensor._make_wrapper_subclass(Intercepting, (8,))
    for error, message, tensors in [
        (ValueError, "overlap", [x, x]),
        (ValueError, "overlap", [x[:5], x[4:]]),
        (ValueError, "overlap", [x[::2], x[::3]]),
        (ValueError, "overlap", x.expand(2, 8)),
        (ValueError, "overlap", x.unfold(0, 3, 2)),
        (ValueError, "overlap", x.cfloat().conj().expand(2, 8)),
        (TypeError, "float32 and float64", [x, x.double()]),
        (TypeError, "cannot reduce int16", x.short()),
        (TypeError, "float8", x.to(torch.float8_e5m2)),
        (TypeError, "sparse", x.to_sparse()),
        (TypeError, "meta", x.to("meta")),
        (TypeError, "Intercepting", wrapper),
        (TypeError, "got numpy.ndarray", x.numpy()),
        (TypeError, "got float", [x, 1.0]),
        (TypeError, "got NoneType", None),
    ]:
        for async_op in (False, True):
            with pytest.raises(error, match=message):
                comm.all_reduce(tensors, async_op=async_op)

    for error, message, tensor, options in [
        (ValueError, "op must be one of 'sum'", x, {"op": "mean"}),
        (ValueError, "PREMUL_SUM", x, {"op": dist.ReduceOp.PREMUL_SUM}),
        (TypeError, "'band' needs integer or bool", x, {"op": dist.ReduceOp.BAND}),
        (TypeError, "floating-point tensors; got bool", x.bool(), {"op": "avg"}),
        (TypeError, "op must be", x, {"op": ["sum"]}),
        (TypeError, "floating-point", x.int(), {"op": "avg"}),
        (TypeError, "not defined for complex64", x.cfloat(), {"op": "max"}),
        (ValueError, "algorithm must be", x, {"algorithm": "rings"}),
        (ValueError, "needs CUDA", x, {"algorithm": "nccl"}),
        (ValueError, "compression must be", x, {"compression": "int3"}),
        (TypeError, "got int32", x.int(), {"compression": "int8"}),
        (ValueError, "'sum' or 'avg'", x, {"compression": "fp16", "op": "max"}),
        (ValueError, "every hop", x, {"compression": "fp16", "algorithm": "ring"}),
        (ValueError, "from 0 to 1", x, {"lane": 2}),
        (ValueError, "from 0 to 1", x, {"lane": -1}),
        (TypeError, "integer", x, {"lane": 0.0}),
        (TypeError, "integer", x, {"lane": False}),
        (TypeError, "async_op", x, {"async_op": "no"}),
        (TypeError, "unexpected keyword", x, {"group": None}),
    ]:
        with pytest.raises(error, match=message):
            comm.all_reduce(tensor, **options)

    with pytest.raises(ValueError, match="root must be from 0 to 1"):
        comm.broadcast(x, root=2)
    with pytest.raises(ValueError, match="2 times as large as its input; got 8 and 3"):
        comm.all_gather(x, torch.ones(3))
    with pytest.raises(ValueError, match="overlap"):
        comm.reduce_scatter(x[1:5], x)
    with pytest.raises(TypeError, match="float32 and int64"):
        comm.reduce_scatter(torch.ones(4), x.long())
    with pytest.raises(TypeError, match="copied"):
        copy.deepcopy(comm)
    assert (x == 1).all()


def _bad_transfers_and_shares(comm):
    x, y = torch.ones(8), torch.ones(8)
    for error, message, call, arguments in [
        (ValueError, "dst must be from 0 to 1", comm.send, (x, 2)),
        (ValueError, "src must be from 0 to 1", comm.recv, (x, -1)),
        (TypeError, "src must be an integer", comm.recv, (x, None)),
        (ValueError, "itself", comm.send, (x, 0)),
        (ValueError, "overlap", comm.recv, (x.expand(2, 8), 1)),
        (ValueError, "tag must be from 0", comm.send, (x, 1, -1)),
        (ValueError, "tag must be from 0", comm.recv, (x, 1, 2**63)),
        (TypeError, "tag must be an integer", comm.send, (x, 1, "a")),
        (TypeError, "tag must be an integer", comm.send, (x, 1, True)),
        (TypeError, "got NoneType", comm.gather, (None, x)),
        (ValueError, "2 times as large as its input; got 8 and 3", comm.gather, (x, y[:3])),
        (ValueError, "2 times as large as its output; got 8 and 8", comm.scatter, (x, y)),
        (ValueError, "overlap", comm.scatter, (x[4:], x)),
        (ValueError, "input of 7 elements into 2 equal", comm.all_to_all, (x, y[:7])),
        (ValueError, "each of 2 ranks; got 3", comm.all_to_all, (x, y, [4, 2, 2])),
        (ValueError, "add up to the input's 8; got 7", comm.all_to_all, (x, y, None, [4, 3])),
        (ValueError, "each of output_sizes must be from 0", comm.all_to_all, (x, y, [9, -1])),
        (ValueError, "output_sizes is empty", comm.all_to_all, (x, y, [])),
        (TypeError, "each of output_sizes must be an", comm.all_to_all, (x, y, [4.0, 4.0])),
        (TypeError, "output_sizes must be a list", comm.all_to_all, (x, y, 4)),
        (ValueError, "sends itself 4 elements but expects 3", comm.all_to_all, (x, y, [3, 5])),
        (ValueError, "overlap", comm.all_to_all, (x[:4], x[2:6])),
    ]:
        for async_op in (False, True):
            with pytest.raises(error, match=message):
                call(*arguments, async_op=async_op)


def _bad_arguments():
    for error, options in [
        (ValueError, {"lanes": 0}),
        (TypeError, {"lanes": "2"}),
        (ValueError, {"transport": "udp"}),
        (ValueError, {"timeout": 0}),
        (ValueError, {"timeout": float("nan")}),
        (TypeError, {"timeout": "1 minute"}),
        (TypeError, {"process_group": "world"}),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            Communicator(**options)

    with Communicator(timeout=datetime.timedelta(minutes=1)) as comm:
        tensor = torch.ones(3)
        comm.all_reduce(tensor)
        # On one rank only: had anything been sent, the ranks would now be out of step.
        if comm.rank == 0:
            _bad_calls(comm)
            _bad_transfers_and_shares(comm)
        comm.all_reduce(tensor, compression="none", algorithm="ring")
        assert tensor.tolist() == [4, 4, 4]
    comm.close()
    with pytest.raises(bucketline.Error, match="closed"):
        comm.barrier()


def test_bad_arguments():
    run_ranks(2, _bad_arguments)


def test_a_process_group_must_exist():
    with pytest.raises(ValueError, match="init_process_group"):
        Communicator()
