"""The rank at fault is named in sends, receives and personalized collectives, and in subgroups."""

import concurrent.futures
import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from bucketline import CollectiveTimeout, Communicator, MismatchError, PeerError
from bucketline._comm.context import Context, Relay
from ordering import await_true, meet
from ranks import run_ranks


def _fails(kind, words, ranks, call, *arguments, **options):
    with pytest.raises(kind, match=words) as caught:
        call(*arguments, **options)
    assert caught.value.ranks == ranks


def _mismatches(transport):
    def check(words, ranks, call):
        with Communicator(transport=transport) as comm:
            meet()
            _fails(MismatchError, words, ranks, call, comm)

    def transfer(received):
        def call(comm):
            if comm.rank in (1, 3):
                return comm.barrier()
            return comm.recv(received, 2, 5) if comm.rank == 0 else comm.send(torch.ones(4), 0, 5)

        return call

    for received, words in [(torch.zeros(3), "count=3"), (torch.zeros(4).int(), ".*int32")]:
        sides = f"tag 5 .* rank 2 sends count=4, dtype=float32; rank 0 expects {words}"
        check(sides, (0, 2), transfer(received))
        assert not received.any()

    def all_to_all(comm):
        sizes = [2, 2, 7 if comm.rank == 1 else 2, 2]
        comm.all_to_all(torch.empty(sum(sizes)), torch.ones(8), sizes)

    check("rank 2 sends count=2 to rank 1, which expects count=7", (1, 2), all_to_all)

    def gather(comm):
        comm.gather(torch.empty(8), torch.ones(3 if comm.rank == 2 else 2))

    check("rank 2 has count=3; ranks .* have count=2", (2,), gather)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_sizes_differ(transport):
    # With four, the others outvote the odd one even if one of them is late.
    run_ranks(4, _mismatches, transport)


def _absences():
    rank, tensor = dist.get_rank(), torch.ones(3)
    with Communicator() as comm, concurrent.futures.ThreadPoolExecutor() as pool:
        words = r"after 0.6 s: rank 1 .* waits in turn for rank 2 .* has not made the matching call"
        if rank == 1:
            waiting = pool.submit(_fails, CollectiveTimeout, words, (2,), comm.recv, tensor, 2)
            await_true(lambda: comm._context.is_busy)
        meet()
        if rank == 0:
            comm._context.set_timeout(0.6)
            _fails(CollectiveTimeout, words, (2,), comm.recv, tensor, 1)
        elif rank == 1:
            waiting.result()
        dist.barrier()

    with Communicator(transport="tcp") as comm:
        if rank == 0:
            words = r"rank 1 .* closed the communicator without matching send\(.*\) to rank 1"
            _fails(PeerError, words, (1,), comm.send, tensor, 1)


def test_a_peer_stays_away_or_leaves():
    run_ranks(3, _absences)


def _receives_posted_far_ahead():
    rank, tensor = dist.get_rank(), torch.ones(3)
    for finish in (lambda comm, work: work.get_future().wait(), lambda comm, work: comm.close()):
        comm = Communicator(timeout=0.3)
        work = comm.recv(tensor, 1, async_op=True) if rank == 0 else None
        time.sleep(0.8)
        if rank == 0:
            assert not work.is_completed()
            with contextlib.suppress(CollectiveTimeout):
                finish(comm, work)
            _fails(CollectiveTimeout, "has not made the matching call", (1,), work.is_completed)
        dist.barrier()


def test_a_transfers_timeout_runs_only_while_it_is_awaited():
    run_ranks(2, _receives_posted_far_ahead)


def _killed_in_a_subgroup():
    relay, rank, tensor = Relay(), dist.get_rank(), torch.ones(3)

    def context_of(*ranks):
        group = dist.new_group(ranks)
        options = {"lanes": 1, "transport": "auto", "timeout": 60, "relay": relay}
        return Context(group, job_ranks=ranks, **options) if rank in ranks else None

    world, with_victim, without = context_of(0, 1, 2, 3), context_of(2, 3), context_of(0, 1)
    anyone = Context(None, lanes=1, transport="tcp", timeout=60)
    meet()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    words = r"rank 3 \(on .* died before its part in recv\(.*\) from "
    if rank == 2:
        _fails(PeerError, words + "rank 3", (3,), with_victim.run, "recv", tensor, peer=1)
        # It stays, so only the relay can have told the others.
        dist.group.WORLD.get_group_store().wait(["told"])
        return
    _fails(PeerError, words + "rank 3", (3,), world.run, "recv", tensor, peer=2)
    _fails(PeerError, words + "any rank", (3,), anyone.run, "recv", tensor)
    without.run("all_reduce", tensor)
    assert (tensor == 2).all()
    dist.group.WORLD.get_group_store().set("told", "")


def test_a_death_reaches_every_group_that_has_the_rank():
    run_ranks(4, _killed_in_a_subgroup, victims=[3])


def _given_verdict():
    context = Context(None, lanes=1, transport="auto", timeout=0.1)
    context.set_timeout(60)
    work = context.run("recv", torch.ones(1), peer=1 - context.rank, async_op=True)
    if context.rank == 0:
        _fails(CollectiveTimeout, "did not end", (1,), work.wait, 0.5)
        context.fail(MismatchError("as I say", [1]))
    _fails(MismatchError, "^as I say$", (1,), work.wait)


def test_a_caller_may_give_the_verdict():
    run_ranks(2, _given_verdict)
