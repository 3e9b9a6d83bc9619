"""Lanes, the background thread, and calls from several threads."""

import concurrent.futures
import ctypes
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator
from comm.reference import ALGORITHMS, reduced, whole_numbers
from ranks import run_ranks


def _lanes_are_independent(transport):
    with Communicator(lanes=3, transport=transport) as comm:
        rank, size = comm.rank, comm.world_size
        # Each rank starts with another lane, which would deadlock a single queue.
        tensors = [whole_numbers(rank, 200_000 + lane) for lane in range(3)]
        order = [(rank + step) % 3 for step in range(3)]
        works = [comm.all_reduce(tensors[lane], lane=lane, async_op=True) for lane in order[:2]]
        comm.all_reduce(tensors[order[2]], lane=order[2])
        for work in works:
            work.wait()
            assert work.is_completed()
        for lane, tensor in enumerate(tensors):
            assert torch.equal(tensor, reduced(size, 200_000 + lane))

        # A lane keeps its order, so each call sees the result of the one before.
        tensor = torch.ones(30_000, dtype=torch.int64)
        for algorithm in ALGORITHMS * 3:
            comm.all_reduce(tensor, algorithm=algorithm, async_op=True)
        comm.barrier()
        assert (tensor == size ** (3 * len(ALGORITHMS))).all()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_lanes_are_independent_and_ordered(transport):
    run_ranks(3, _lanes_are_independent, transport)


def _progress_without_the_gil(begun, ended):
    with Communicator() as comm:
        tensor = torch.ones(1_000_000)
        if comm.rank == 0:
            work = comm.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            # PyDLL holds the GIL, from before rank 1 begins the call until it has ended it.
            assert ctypes.PyDLL(None).system(f"echo > '{begun}'; cat '{ended}'".encode()) == 0
            work.wait()
        else:
            begun.read_text()
            comm.all_reduce(tensor)
            ended.write_text("")
        assert (tensor == 2).all()


def test_progress_needs_neither_the_caller_nor_the_gil(tmp_path):
    pipes = tmp_path / "begun", tmp_path / "ended"
    for pipe in pipes:
        os.mkfifo(pipe)
    run_ranks(2, _progress_without_the_gil, *pipes)


def _dropped_handles():
    with Communicator() as comm:
        if comm.rank == 1:
            dist.barrier()
        tensors = [torch.full((500_000,), 3.0), torch.full((9, 2), 3.0)[:, 0]]
        alive, kept = weakref.ref(tensors[0]), tensors[1]
        comm.all_reduce(tensors, async_op=True)
        tensors.clear()
        if comm.rank == 0:
            gc.collect()
            assert alive() is not None
            dist.barrier()
        comm.barrier()
        assert (kept == 6).all()
        comm.barrier()
        assert alive() is None

    # Dropping the communicator, too, waits for what is pending.
    tensor = torch.ones(500_000)
    Communicator().all_reduce(tensor, async_op=True)
    assert (tensor == 2).all()


def test_dropped_handles():
    run_ranks(2, _dropped_handles)


def _threads():
    with Communicator(lanes=4) as comm:

        def use(lane):
            for count in range(1, 60_000, 1500):
                tensor = whole_numbers(comm.rank, count)
                work = comm.all_reduce(tensor, lane=lane, async_op=count % 7 < 3)
                if work is not None:
                    work.wait()
                assert torch.equal(tensor, reduced(comm.world_size, count))

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(use, range(4)))


def test_a_thread_on_each_lane():
    run_ranks(3, _threads)


def _profiled():
    with Communicator() as comm, torch.profiler.profile() as profile:
        comm.all_reduce(torch.ones(4))
        comm.broadcast(torch.ones(4), async_op=True).wait()
    return {event.name for event in profile.events()}


def test_collectives_show_in_the_profiler():
    assert {"bucketline::all_reduce", "bucketline::broadcast"} <= run_ranks(2, _profiled)[0]


def _storage_replaced():
    with Communicator() as comm:
        layer = torch.nn.Linear(64, 64)
        tensors = [each.data.fill_(1) for each in layer.parameters()]
        storages = [weakref.ref(each.untyped_storage()) for each in tensors]
        if comm.rank == 0:
            work = comm.all_reduce(list(layer.parameters()), async_op=True)
            tensors.clear()
            layer.half()
            assert all(storage() is not None for storage in storages)
            bystanders = [torch.full((64, 64), 7.0) for _ in range(20)]
        dist.barrier()
        if comm.rank == 0:
            work.wait()
            assert all(each.eq(7).all() for each in bystanders)
            assert all(storage() is None for storage in storages)
        else:
            comm.all_reduce(tensors)
            assert all(each.eq(2).all() for each in tensors)


def test_a_call_keeps_the_memory_of_a_tensor_that_is_given_other():
    run_ranks(2, _storage_replaced)
