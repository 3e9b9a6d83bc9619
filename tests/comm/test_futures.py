"""A handle's future completes by itself, and its wait can give up without harm."""

import datetime
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist

from bucketline import CollectiveTimeout, Communicator, MismatchError
from ranks import run_ranks


def _futures_complete_by_themselves(comm):
    tensors = [torch.ones(200_000), torch.ones(3)]
    if comm.rank != 0:
        dist.barrier()
    work = comm.all_reduce(tensors, async_op=True)
    future = work.get_future()
    if comm.rank == 0:
        assert not future.done()
        dist.barrier()
    assert [id(each) for each in future.wait()] == [id(each) for each in tensors]
    assert (tensors[0] == 3).all()
    assert work.get_future().done()
    assert comm.barrier(async_op=True).get_future().wait() == []


def _a_callback_may_wait_for_another_collective(comm):
    def reduce_again(future):
        return comm.all_reduce(future.value(), async_op=True).get_future().wait()[0]

    if comm.rank != 0:
        dist.barrier()
    chained = comm.all_reduce(torch.ones(2), async_op=True).get_future().then(reduce_again)
    if comm.rank == 0:
        dist.barrier()
    assert chained.wait().tolist() == [9, 9]


def _callbacks_keep_their_order_unless_one_waits_for_the_next(comm):
    order = []

    def keep_busy(number, _):
        comm.barrier(lane=1)
        order.append(number)

    if comm.rank != 0:
        dist.barrier()
    futures = [comm.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(8)]
    if comm.rank == 0:
        last = futures[-2].then(lambda _: futures[-1].wait()[0].item())
        ends = [futures[number].then(partial(keep_busy, number)) for number in range(6)]
        dist.barrier()
        torch.futures.wait_all(ends)
        assert order == list(range(6)) and last.wait() == 3
    else:
        for _ in range(6):
            comm.barrier(lane=1)


def _a_pending_receive_holds_up_no_future(comm):
    if comm.rank == 0:
        receiving = comm.recv(torch.zeros(2), 1, async_op=True).get_future()
    assert comm.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0] == 3
    if comm.rank == 1:
        comm.send(torch.ones(2), 0)
    elif comm.rank == 0:
        assert receiving.wait()[0].tolist() == [1, 1]


def _a_wait_gives_up_and_the_call_goes_on(comm):
    tensor, message = torch.ones(5), torch.full((3,), float(comm.rank))
    if comm.rank == 0:
        works = comm.all_reduce(tensor, async_op=True), comm.recv(message, 2, 4, async_op=True)
        for timeout in (1e-9, datetime.timedelta(milliseconds=20)):
            with pytest.raises(CollectiveTimeout, match=r"all_reduce.* did not end") as caught:
                works[0].wait(timeout=timeout)
            assert caught.value.ranks == (1, 2)
        with pytest.raises(CollectiveTimeout, match=r"tag=4\) did not end within 0.01 s") as caught:
            works[1].wait(0.01)
        assert caught.value.ranks == (2,)
        for error, timeout in [(ValueError, 0), (ValueError, float("nan")), (TypeError, "1")]:
            with pytest.raises(error, match="timeout must be"):
                works[0].wait(timeout)
    dist.barrier()
    if comm.rank == 0:
        works[0].wait(timeout=float("inf"))
        works[1].wait(timeout=60)
        assert (message == 2).all()
    else:
        comm.all_reduce(tensor)
    if comm.rank == 2:
        comm.send(message, 0, 4)
    assert (tensor == 3).all()


def _futures():
    with Communicator() as comm:
        _futures_complete_by_themselves(comm)
        _a_callback_may_wait_for_another_collective(comm)
        _callbacks_keep_their_order_unless_one_waits_for_the_next(comm)
        _a_pending_receive_holds_up_no_future(comm)
        _a_wait_gives_up_and_the_call_goes_on(comm)
        last = comm.all_reduce(torch.ones(500_000), async_op=True).get_future()
    assert last.done()
    assert not any(thread.name == "bucketline-futures" for thread in threading.enumerate())

    with Communicator() as comm:
        future = comm.all_reduce(torch.ones(1 + (comm.rank == 1)), async_op=True).get_future()
        with pytest.raises(MismatchError) as caught:
            future.wait()
        assert caught.value.ranks == (1,)


def test_futures_and_timeouts():
    run_ranks(3, _futures)
