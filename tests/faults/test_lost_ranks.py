"""A rank dies, leaves, stops, stays away or is interrupted."""

import os
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fault_cases import CULPRIT, RANKS, everywhere, expect_failure, stepper

from bucketline import CollectiveTimeout, Communicator, Error, PeerError
from bucketline._comm import context
from ordering import after_a_warning, await_true, meet, signal_during_a_wait, warn_of_waits_after
from ranks import run_ranks


def _dies(transport, setting):
    step, owner = stepper(setting, transport=transport)
    step()
    meet()
    if dist.get_rank() == CULPRIT:
        # Like a DataLoader worker, this child outlives its parent for a while.
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        dist.group.WORLD.get_group_store().set("child", str(child))
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while True:
            step()
    child = int(dist.group.WORLD.get_group_store().get("child"))
    expect_failure(step, PeerError, rf"rank {CULPRIT} \(on {socket.gethostname()}\) died")
    os.kill(child, 0)
    owner.close()
    return child


@everywhere
def test_a_rank_is_killed_while_its_child_lives(transport, setting):
    os.kill(run_ranks(RANKS, _dies, transport, setting, victims=[CULPRIT])[0], signal.SIGKILL)


def _leaves(transport, setting):
    step, owner = stepper(setting, transport=transport)
    if dist.get_rank() != CULPRIT:
        expect_failure(step, PeerError, f"rank {CULPRIT} .* exited or closed")
    owner.close()


@everywhere
def test_a_rank_leaves_early(transport, setting):
    run_ranks(RANKS, _leaves, transport, setting)


def _stalls(transport, setting, is_stopped):
    def time_out_once_all_have_warned():
        meet(rank for rank in range(RANKS) if rank != CULPRIT)
        (owner._context if setting == "plain" else owner._hook.context).set_timeout(1)

    warn_of_waits_after(1.0)
    step, owner = stepper(setting, transport=transport)
    if dist.get_rank() == CULPRIT:
        os.kill(os.getpid(), signal.SIGSTOP) if is_stopped else time.sleep(120)
    cause = "not answer" if is_stopped else "not made the call"
    # The warning also names any other rank that is late.
    with after_a_warning(time_out_once_all_have_warned, rf"{CULPRIT}(, \d)* \(on .* {cause}"):
        expect_failure(step, CollectiveTimeout, f"after 1 s: rank {CULPRIT} .* {cause}")
    owner.close()


@pytest.mark.parametrize(
    ("transport", "setting", "is_stopped"),
    [
        ("shm", "plain", True),
        ("tcp", "plain", False),
        ("shm", "backward", False),
        ("tcp", "backward", True),
    ],
)
def test_a_rank_is_stopped_or_never_calls(transport, setting, is_stopped):
    run_ranks(RANKS, _stalls, transport, setting, is_stopped, victims=[CULPRIT])


def _interrupted(transport, setting):
    if dist.get_rank() == CULPRIT:
        warn_of_waits_after(0.2)
    step, owner = stepper(setting, transport=transport)
    store = dist.group.WORLD.get_group_store()
    if dist.get_rank() == CULPRIT:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), signal_during_a_wait(signal.SIGINT):
            step()
        store.set("interrupted", "")
    else:
        if dist.get_rank() == 0:
            store.wait(["interrupted"])
        expect_failure(step, PeerError, f"rank {CULPRIT} was interrupted")
    owner.close()


@everywhere
def test_ctrl_c_while_waiting(transport, setting):
    run_ranks(RANKS, _interrupted, transport, setting)


def _after_a_failure(transport):
    comm = Communicator(transport=transport)
    tensors = [torch.ones(300_000) for _ in range(4)]
    if comm.rank == CULPRIT:
        dist.barrier()
        comm._context.abort("testing")
    else:
        works = [comm.all_reduce(each, lane=i % 2, async_op=True) for i, each in enumerate(tensors)]
        dist.barrier()
        for call in [*(work.wait for work in works), works[0].is_completed, comm.barrier]:
            expect_failure(call, PeerError, "gave up: testing")
    for tensor in tensors:
        tensor.fill_(7)
    comm.close()
    with pytest.raises(Error):
        comm.barrier()
    assert all((tensor == 7).all() for tensor in tensors)

    with Communicator(transport=transport) as fresh:
        fresh.all_reduce(tensors)
    assert all((tensor == 7 * RANKS).all() for tensor in tensors)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_call_raises_after_a_failure_and_a_new_communicator_works(transport):
    run_ranks(RANKS, _after_a_failure, transport)


def _signal_while_raising():
    with Communicator() as comm:
        if comm.rank == 0:
            work = comm.barrier(async_op=True)
            comm._context.abort("testing")
            with mock.patch.object(Error, "__init__", side_effect=KeyboardInterrupt):
                for call in (work.wait, comm.barrier):
                    with pytest.raises(KeyboardInterrupt):
                        call()
        dist.barrier()


def test_a_signal_handler_may_raise_while_a_failure_is_being_raised():
    run_ranks(2, _signal_while_raising)


def _finishes_first(transport, says_goodbye):
    comm = Communicator(transport=transport)
    tensor = torch.full((3_000_000,), float(comm.rank))
    comm.broadcast(tensor, root=0, algorithm="chain")
    if comm.rank == 0 and not says_goodbye:
        os._exit(0)
    comm.close()
    if comm.rank == 0:
        os._exit(0)
    assert not tensor.any()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_rank_that_has_done_its_part_fails_nobody(transport):
    run_ranks(RANKS, _finishes_first, transport, says_goodbye=True, victims=[0])
    # Without a goodbye the others must not stand still, as they would if a third rank paused.
    run_ranks(2, _finishes_first, transport, says_goodbye=False, victims=[0])


def _raises_with_work_pending():
    if dist.get_rank() == 1:
        with pytest.raises(ZeroDivisionError), Communicator() as comm:
            comm.all_reduce(torch.ones(1), lane=1, async_op=True)
            raise ZeroDivisionError("oops")
    else:
        with Communicator() as comm:
            expect_failure(comm.barrier, PeerError, "left after ZeroDivisionError: oops", [1])


def test_an_exception_does_not_wait_for_what_is_pending():
    run_ranks(2, _raises_with_work_pending)


def _raises_while_a_thread_waits():
    if dist.get_rank() == 1:
        with pytest.raises(ZeroDivisionError), Communicator() as comm:
            waiter = threading.Thread(
                target=expect_failure, args=(comm.barrier, Error, "oops", [1])
            )
            waiter.start()
            await_true(lambda: comm._context.is_busy)
            raise ZeroDivisionError("oops")
        waiter.join()
    else:
        with Communicator() as comm:
            expect_failure(lambda: comm.barrier(lane=1), PeerError, "oops", [1])


def test_an_exception_does_not_wait_for_another_threads_call():
    run_ranks(2, _raises_while_a_thread_waits)


def _exits_normally_with_work_pending():
    tensor = torch.ones(1)
    with pytest.raises(SystemExit), Communicator() as comm:
        time.sleep(0.3 * comm.rank)
        comm.all_reduce(tensor, async_op=True)
        raise SystemExit(0)
    assert tensor.item() == 2


def test_a_normal_exit_waits_for_what_is_pending():
    run_ranks(2, _exits_normally_with_work_pending)


def _drops_an_unmatched_call():
    context._UNATTENDED_TIMEOUT = 1.0
    comm = Communicator()
    if comm.rank == 0:
        comm.barrier(async_op=True)
        del comm
    dist.barrier()


def test_an_unattended_close_does_not_wait_out_the_timeout():
    run_ranks(2, _drops_an_unmatched_call, timeout=60)
