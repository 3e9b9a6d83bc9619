"""The Python side of the GPU path. A barrier is what waits for the stand-in's device here."""

import ctypes
import logging.handlers
import os
import signal
import threading
import warnings
import weakref

import pytest
import torch

import bucketline
from comm.reference import noise, reduced, whole_numbers
from cuda_build import needs_nvcc
from ordering import await_true, signal_during_a_wait
from python_on_stand_in import (
    NVTX_RANGES,
    controls,
    load_stand_in,
    run_on_stand_in,
)
from ranks import run_ranks

pytestmark = needs_nvcc


def _collectives(comm):
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"  # for the second lane
    rank, size = comm.rank, comm.world_size
    own, total = whole_numbers(rank, 600), reduced(size, 600)
    for algorithm in ("auto", "nccl", "ring"):
        summed, copied, share = own.clone(), own.clone(), torch.empty(600 // size)
        transposed = own.view(20, 30).t().contiguous().t()
        comm.all_reduce([summed[:7], summed[7:]], algorithm=algorithm)
        work = comm.reduce(transposed, root=1, algorithm=algorithm, lane=1, async_op=True)
        comm.broadcast(copied, root=2, algorithm=algorithm)
        comm.reduce_scatter(share, own, algorithm=algorithm)
        # Another lane, so only the caller's stream orders this after the last.
        comm.all_gather(gathered := torch.empty(600), share, algorithm=algorithm, lane=1)
        parts = list((in_place := own.clone()).tensor_split([7, 350]))
        own_share = list(in_place.chunk(size)[rank].tensor_split([50]))
        comm.reduce_scatter(own_share, parts, algorithm=algorithm)
        comm.all_gather(parts, own_share, algorithm=algorithm)
        work.wait()
        work.wait()
        comm.barrier()
        assert torch.equal(in_place, total)
        assert work.is_completed()
        assert torch.equal(summed, total)
        assert torch.equal(transposed.flatten(), total if rank == 1 else own)
        assert torch.equal(copied, whole_numbers(2, 600))
        assert torch.equal(gathered, total)

    names = {"all_reduce", "reduce", "broadcast", "reduce_scatter", "all_gather"}
    assert set(NVTX_RANGES) == {f"bucketline::{name}" for name in names}

    tensor, residual = noise(rank, 1000), torch.zeros(1000)
    options = {"op": "sum", "compression": "int8", "lane": 0, "async_op": False}
    comm._context.run("all_reduce", tensor, residuals=residual, **options)
    comm.all_reduce(residual)
    comm.barrier()
    exact = sum(noise(other, 1000) for other in range(size))
    assert not torch.allclose(tensor, exact, atol=1e-4)
    torch.testing.assert_close(tensor + residual, exact)


def test_collectives():
    run_on_stand_in(3, _collectives)


def _bad_arguments(comm):
    tensor = torch.ones(8)
    if comm.rank == 0:
        with pytest.raises(ValueError, match="overlap"):
            comm.all_reduce([tensor, tensor[2:]])
        with pytest.raises(TypeError, match="floating-point"):
            comm.all_reduce(tensor.int(), op="avg")
        with pytest.raises(ValueError, match="NCCL has no such reduction"):
            comm.all_reduce(tensor.int(), op="band", algorithm="nccl")
    work = comm.all_reduce(tensor, async_op=True)
    comm.close()
    assert work.is_completed()
    assert tensor.tolist() == [2] * 8


def test_bad_arguments_leave_it_usable_and_close_finishes_calls():
    run_on_stand_in(2, _bad_arguments)


_rank_0_has_looked = threading.Event()


def _lifetimes(comm):
    # The CPU's allocator knows no streams, so a blocking call's tensor has to stay here.
    comm.all_reduce(connecting := torch.ones(4))
    if comm.rank == 1:
        _rank_0_has_looked.wait(30)
    tensors = [torch.ones(4), torch.ones(4)]
    dropped, awaited = map(weakref.ref, tensors)
    comm.all_reduce(tensors[:1], async_op=True)
    work = comm.all_reduce(tensors[1], async_op=True)
    tensors.clear()
    if comm.rank == 0:
        assert not work.is_completed()
        assert dropped() is not None
        assert awaited() is not None
        # From here on, whatever reuses its memory on this stream comes after the call.
        result = awaited().view(4).detach()
        work.wait()
        del work  # which keeps them for its future
        assert awaited() is None
        _rank_0_has_looked.set()
    comm.barrier()
    assert dropped() is None
    assert connecting.tolist() == [2] * 4
    return comm.rank == 0 and result.tolist()


def test_tensors_live_as_long_as_the_device_needs_them():
    assert run_on_stand_in(2, _lifetimes)[0] == [2] * 4


def _fail_at_first_call(comm, way):
    if comm.rank == 3 and way == "leaves":
        return None
    with pytest.raises(bucketline.Error) as caught:
        comm.all_reduce(torch.ones(5 if comm.rank == 3 else 4))
    with pytest.raises(type(caught.value)):
        comm.all_reduce(torch.ones(4))
    return type(caught.value), caught.value.ranks


def _one_leaves(comm):
    return _fail_at_first_call(comm, "leaves")


def _one_differs(comm):
    return _fail_at_first_call(comm, "differs")


def test_set_up_names_the_rank():
    assert set(run_on_stand_in(5, _one_leaves)) == {None, (bucketline.PeerError, (3,))}
    assert set(run_on_stand_in(5, _one_differs)) == {(bucketline.MismatchError, (3,))}


def _interrupted(comm):
    tensor = torch.ones(4)
    comm.all_reduce(tensor)
    if comm.rank == 0:
        comm.all_reduce(tensor)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), signal_during_a_wait(signal.SIGINT):
            comm.barrier()
        return None
    await_true(comm._context._dispatcher.failure)
    with pytest.raises(bucketline.PeerError, match="interrupted") as caught:
        comm.barrier()
    return caught.value.ranks


def test_ctrl_c_while_waiting_for_the_device():
    assert run_on_stand_in(2, _interrupted, warn_after=0.2) == [None, (0,)]


_both_have_called = threading.Barrier(2)


def _leaves_with_a_call_on_the_device(comm):
    comm.all_reduce(tensor := torch.ones(4))
    comm.barrier()
    _both_have_called.wait(30)
    controls().stand_in_hold_devices_and_let_aborts_free_peers()
    comm.all_reduce(tensor)
    # The hosts now agree on the call, and have nothing left to do.
    comm.barrier(async_op=True).wait()
    _both_have_called.wait(30)
    if comm.rank == 1:
        with pytest.raises(LookupError), comm:
            raise LookupError("a bad batch")
    _both_have_called.wait(30)
    if comm.rank == 0:
        with pytest.raises(bucketline.PeerError, match="rank 1 left after LookupError"):
            comm.barrier()


def test_a_rank_that_aborts_its_kernels_fails_the_others_calls():
    run_on_stand_in(2, _leaves_with_a_call_on_the_device)


def _short_of_memory(comm):
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    logging.getLogger("bucketline").addHandler(log := logging.handlers.BufferingHandler(9))
    comm.all_reduce(tensor := torch.ones(4))
    controls().stand_in_limit_memory(1, ctypes.c_size_t(600 << 20))
    for _ in range(2):
        comm.all_reduce(tensor, lane=1, async_op=True).wait()
    comm.barrier()
    assert tensor.tolist() == [8] * 4
    assert controls().stand_in_communicators(comm.rank) == 1
    return [record.getMessage() for record in log.buffer]


def test_ranks_carry_on_without_a_lane_that_does_not_fit():
    messages = run_on_stand_in(2, _short_of_memory)[0]
    assert len(messages) == 2 and "lane 1 does not fit" in messages[0]


def _versions():
    load_stand_in()
    from bucketline import _cuda
    from bucketline._comm import gpu

    def open_gpu():
        comm = bucketline.Communicator()
        comm.all_reduce(torch.ones(1))
        return comm._context.gpu

    built = 1000 * _cuda.CUDA_VERSION[0]
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        controls().stand_in_set_versions(22800, built)
        assert open_gpu().orders_launches
    assert gpu.describe()["driver_problem"] is None
    for code, orders in ((22707, True), (22501, False)):
        controls().stand_in_set_versions(code, built)
        with pytest.warns(match=r"NCCL 2\.2\d\.\d can hang"):
            assert open_gpu().orders_launches == orders

    controls().stand_in_set_versions(22800, built - 1000 + 80)
    words = f"too old: it runs CUDA {built // 1000 - 1}.8"
    assert words in gpu.describe()["driver_problem"]
    with pytest.raises(bucketline.Error, match=words):
        open_gpu()


def test_an_old_nccl_is_warned_of_and_an_old_driver_named():
    run_ranks(1, _versions)


def _forks(comm):
    tensor = torch.ones(4)
    comm.all_reduce(tensor)
    if (child := os.fork()) == 0:
        status = 1
        try:
            comm.all_reduce(tensor)
        except bucketline.Error as error:
            comm.close()
            status = int("forked child" not in str(error))
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_is_refused_and_closes_at_once():
    assert run_on_stand_in(1, _forks) == [0]
