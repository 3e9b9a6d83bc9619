"""Who is named when a job has several groups, or its ranks disagree on one."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator, MismatchError, PeerError
from bucketline._comm.rendezvous import agreement
from ordering import meet
from ranks import run_ranks


def _expect_blame(group, rank):
    with pytest.raises(PeerError) as caught:
        dist.barrier(group)
    assert caught.value.ranks == (rank,), caught.value


def _die_if(rank):
    """The ranks die from the highest down, so those up to `rank` are the ones alive."""
    meet(range(rank + 1))
    if dist.get_rank() == rank:
        os._exit(0)


def _second_death(course):
    group = None if course == "a new group" else dist.new_group([0, 1, 2])
    pair = dist.new_group([2, 3]) if course == "only rank 2 notices" else None
    _die_if(3)
    if course != "only rank 2 notices":
        _expect_blame(None, 3)
    elif dist.get_rank() == 2:
        _expect_blame(pair, 3)
    if course == "a new group":
        group = dist.new_group([0, 1, 2], use_local_synchronization=True)
    if course != "no call between":
        dist.barrier(group)
    _die_if(2)
    _expect_blame(group, 2)


@pytest.mark.parametrize("course", ["a new group", "no call between", "only rank 2 notices"])
def test_a_second_death_is_the_second_ranks(course):
    run_ranks(4, _second_death, course, backend="bucketline", victims=[2, 3])


def _leave_in_turn():
    """Rank 2 leaves because rank 3 has died, and rank 1 because rank 2 has left."""
    rank = dist.get_rank()
    pairs = [dist.new_group([low, low + 1], backend="bucketline") for low in range(3)]
    _die_if(3)
    _expect_blame(pairs[rank], 3)
    if rank == 2:
        # Its monitor tells the other groups meanwhile. A pause would use up a single sleep.
        for _ in range(30):
            time.sleep(0.01)
        os._exit(0)
    elif rank == 1:
        dist.destroy_process_group(pairs[0])


def test_ranks_that_leave_over_a_death_pass_its_name_on():
    run_ranks(4, _leave_in_turn, victims=[2, 3])


def _disagree(views, delays):
    rank = dist.get_rank()
    dist.barrier()
    time.sleep(delays[rank])
    try:
        group = dist.new_group(views[rank])
        if rank in views[rank]:
            dist.all_reduce(total := torch.tensor([10**rank]), group=group)
            assert total == sum(10**each for each in views[rank])
    except MismatchError as error:
        assert "disagree on the group's members" in str(error) and str(views[rank]) in str(error)
        return error.ranks
    return None


def _disagreements():
    agreement._SECONDS_FOR_LATECOMERS = 30
    halves, most = [[0, 3], [1, 2], [1, 2], [0, 3]], [[0, 1, 2, 3]] * 3
    for delays in ([0] * 4, [0, 0.1, 0, 0.3], [0, 0.3, 0.3, 0]):
        assert _disagree(halves, delays) is None
        assert _disagree([[0, 1, 3], [0, 1, 2], [0, 1, 2], [0, 1, 3]], delays) == (0, 1, 2, 3)
    assert _disagree([*most, [0, 1, 3]], [0] * 4) == (3,)
    assert _disagree([[0, 1], *most], [0, 0.2, 0, 0]) == (0,)
    # Nobody takes the part of rank 0, and the others wait for it in vain.
    agreement._SECONDS_FOR_LATECOMERS = 0.2
    leaderless = _disagree([[1], [0, 1], [0, 2], [1]], [0] * 4)
    assert leaderless == ((1, 2) if dist.get_rank() in (1, 2) else None)


def test_ranks_that_disagree_on_the_members_are_told_before_the_timeout():
    run_ranks(4, _disagreements, backend="bucketline", timeout=100)


def _late_with_other_members():
    rank = dist.get_rank()
    if rank < 2:
        dist.barrier(dist.new_group([0, 1]))
    dist.barrier()
    if rank == 2:
        with pytest.raises(MismatchError, match=r"\[0, 1, 2\] on rank 2; \[0, 1\] on ranks 0, 1"):
            dist.new_group([0, 1, 2])


def test_a_rank_is_told_if_its_group_has_formed_without_it():
    run_ranks(3, _late_with_other_members, backend="bucketline", timeout=100)


def _under_gloo():
    """Gloo connects by position, so it takes rank 2 for rank 1."""
    agreement._SECONDS_FOR_LATECOMERS = 0.2
    rank = dist.get_rank()
    group = dist.new_group([0, 2] if rank else [0, 1])
    if rank != 1:
        with pytest.raises(MismatchError, match=r"\[0, 1\] on rank 0; \[0, 2\] on rank 2"):
            Communicator(group)


def test_the_members_of_another_backends_group_are_compared_too():
    run_ranks(3, _under_gloo, timeout=100)
