"""Sends and receives deliver the right data, and wait only for their own match."""

import resource
import weakref

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator, _core
from bucketline._comm.context import Context
from comm.reference import COMPLEX, FLOATS, INTEGERS, whole_numbers
from ranks import run_ranks

# Empty, inline, ragged, a few blocks, and several bursts.
COUNTS = (0, 1, 13, 4096, 70_001, 2_500_003)


def _around_the_ring(comm):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size
    dtypes = (*FLOATS, *INTEGERS, *COMPLEX, torch.int16, torch.bool)
    for count, dtype in [*((n, torch.float32) for n in COUNTS), *((77, each) for each in dtypes)]:
        received = torch.empty(count, dtype=dtype)
        sending = comm.send(whole_numbers(comm.rank, count, dtype), after, async_op=True)
        assert comm.recv(received, before) is None
        sending.wait()
        assert torch.equal(received, whole_numbers(before, count, dtype)), (count, dtype)


def _layouts_may_differ(comm):
    values = whole_numbers(0, 60_000)
    if comm.rank == 0:
        comm.send([values[:7], torch.stack([values[7:]] * 2, 1)[:, 0]], 1)
        comm.send(torch.tensor(5.0).expand(9000), 1)
    elif comm.rank == 1:
        matrix, tail = torch.zeros(200, 200), torch.zeros(20_000, 2)
        comm.recv([matrix.t(), tail[:, 1]], 0)
        assert torch.equal(torch.cat([matrix.t().flatten(), tail[:, 1]]), values)
        assert not tail[:, 0].any()
        comm.recv(repeated := torch.empty(9000), 0)
        assert (repeated == 5).all()


def _keys_keep_their_own_order(comm):
    keys = [(tag, lane) for tag in (0, 7, 2**63 - 1) for lane in (0, 1)]
    counts = (300_000, 1, 50)
    if comm.rank == 0:
        works = [
            comm.send(whole_numbers(number, count), 2, tag, lane=lane, async_op=True)
            for count in counts
            for number, (tag, lane) in enumerate(keys)
        ]
        for work in works:
            work.wait()
    elif comm.rank == 2:
        for number, (tag, lane) in reversed(list(enumerate(keys))):
            for count in counts:
                comm.recv(received := torch.empty(count), 0, tag, lane=lane)
                assert torch.equal(received, whole_numbers(number, count))


def _what_is_pending_blocks_nothing(comm):
    large, late = torch.full((3_000_000,), float(comm.rank)), torch.zeros(1)
    if comm.rank == 0:
        pending = [comm.send(large, 1, async_op=True), comm.recv(late, 1, tag=1, async_op=True)]
        comm.recv(early := torch.zeros(1), 1, tag=2)
        assert early == 2
    elif comm.rank == 1:
        comm.send(torch.tensor([2.0]), 0, tag=2)
    comm.all_reduce(total := torch.ones(100_000))
    assert (total == comm.world_size).all()
    if comm.rank == 0:
        assert not any(work.is_completed() for work in pending)
    comm.barrier()
    if comm.rank == 0:
        for work in pending:
            work.wait()
        assert late == 1
    elif comm.rank == 1:
        comm.recv(large, 0)
        comm.send(torch.tensor([1.0]), 0, tag=1)
        assert not large.any()


def _thousands_at_once(comm):
    values, tags = torch.arange(3000.0), range(3000)
    if comm.rank == 1:
        works = [comm.send(values[tag], 2, tag, async_op=True) for tag in tags]
    elif comm.rank == 2:
        values.zero_()
        works = [comm.recv(values[tag], 1, tag, async_op=True) for tag in reversed(tags)]
    for work in works if comm.rank else ():
        work.wait()
    assert torch.equal(values, torch.arange(3000.0))


def _a_dropped_handle_keeps_only_its_own_tensor(comm):
    if comm.rank == 0:
        tensors = [torch.full((5,), 1.0), torch.full((5,), 2.0)]
        first, second = map(weakref.ref, tensors)
        comm.send(tensors.pop(0), 1, tag=1, async_op=True)
        comm.send(tensors.pop(0), 1, tag=2, async_op=True).wait()
        assert first() is not None
        assert second() is None
    elif comm.rank == 1:
        comm.recv(torch.empty(5), 0, tag=2)
    comm.barrier()
    if comm.rank == 1:
        comm.recv(received := torch.empty(5), 0, tag=1)
        assert (received == 1).all()


def _bystanders_may_leave(comm):
    if comm.rank == 1:
        comm.close()
    dist.barrier()
    if comm.rank == 0:
        comm.send(torch.ones(100_000), 2)
    elif comm.rank == 2:
        comm.recv(received := torch.empty(100_000), 0)
        assert (received == 1).all()


def _from_any_source(transport):
    context = Context(None, lanes=1, transport=transport, timeout=None)
    if context.rank == 0:
        seen = {1: [], 2: []}
        for _ in range(8):
            received = torch.empty(2)
            work = context.run("recv", received, tag=3, async_op=True)
            work.wait()
            assert received[0] == _core.source_of(work)
            seen[_core.source_of(work)].append(int(received[1]))
        assert seen == {1: [0, 1], 2: [0, 1, 2, 3, 4, 5]}
    for number in range((0, 2, 6)[context.rank]):
        if (context.rank, number) == (2, 3):
            dist.recv(torch.empty(1), 1)  # rank 1 has closed by then
        context.run("send", torch.tensor([context.rank, float(number)]), peer=0, tag=3)
    context.close()
    if context.rank == 1:
        dist.send(torch.empty(1), 2)


def _transfers(transport):
    with Communicator(transport=transport) as comm:
        _around_the_ring(comm)
        _layouts_may_differ(comm)
        _keys_keep_their_own_order(comm)
        _what_is_pending_blocks_nothing(comm)
        _thousands_at_once(comm)
        _a_dropped_handle_keeps_only_its_own_tensor(comm)
        _bystanders_may_leave(comm)
    _from_any_source(transport)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_transfers(transport):
    run_ranks(3, _transfers, transport)


def _growth_in_mib():
    tensor, other = torch.ones(2, 16 << 20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for transport in ("shm", "tcp"):
        with Communicator(transport=transport) as comm:
            # The barrier holds the receive back, so a send that ran ahead would have to be stored.
            sending = comm.send(tensor, 1 - comm.rank, async_op=True)
            comm.barrier()
            comm.recv(other, 1 - comm.rank)
            sending.wait()
            comm.all_to_all(other, tensor)
            comm.gather(other, tensor[: 8 << 20])
            comm.scatter(other[: 8 << 20], tensor)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def test_memory_does_not_grow_with_the_message():
    assert max(run_ranks(2, _growth_in_mib)) < 16
