"""Failures under torch.distributed name the rank. The benchmark measures how soon."""

import functools
import operator
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_semantics import Image
from backend_training import init_device_mesh, network, pipeline, sharded, train
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import bucketline
from ordering import meet
from ranks import run_ranks

CULPRIT = 3


def on_backend(function, *arguments, world_size=4, victims=()):
    return run_ranks(world_size, function, *arguments, backend="bucketline", victims=victims)


def die_if_culprit(*_):
    if dist.get_rank() == CULPRIT:
        os.kill(os.getpid(), signal.SIGKILL)


def expect_death(call, kind=bucketline.PeerError):
    with pytest.raises(kind, match=rf"rank {CULPRIT} \(on .*\) died") as caught:
        call()
    assert getattr(caught.value, "ranks", (CULPRIT,)) == (CULPRIT,)


def _killed_under_fsdp2():
    """Rank 0 shares no group of the mesh with the culprit, and sees only the others leave."""
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")))
    train(model, steps=1)
    meet()
    model[2].register_forward_pre_hook(die_if_culprit)
    expect_death(lambda: train(model))
    dist.destroy_process_group()


def _killed_in_a_pipeline():
    model, run_batch = pipeline()
    run_batch()
    meet()
    model.register_forward_pre_hook(die_if_culprit)
    expect_death(lambda: [run_batch() for _ in range(3)])


def _killed_under_stock_ddp():
    """DDP keeps only the message."""
    model = DistributedDataParallel(network())
    train(model, steps=2)
    meet()
    die_if_culprit()
    expect_death(lambda: train(model), RuntimeError)


def _killed_in_one_of_several_groups():
    first, second, without = (dist.new_group(ranks) for ranks in ([2, 3], [0, 1, 3], [0, 1, 2]))
    tensor = torch.ones(1)
    meet()
    die_if_culprit()
    work = dist.all_reduce(tensor, group=first if dist.get_rank() == 2 else second, async_op=True)
    expect_death(work.wait)
    assert work.is_completed() and not work.is_success() and work.exception().ranks == (CULPRIT,)
    expect_death(dist.barrier)
    expect_death(lambda: functional.all_reduce(tensor, "sum", dist.group.WORLD) + 0)
    dist.all_reduce(tensor.fill_(1), group=without)
    assert tensor.item() == 3


@pytest.mark.parametrize(
    "job",
    [
        _killed_under_fsdp2,
        _killed_in_a_pipeline,
        _killed_under_stock_ddp,
        _killed_in_one_of_several_groups,
    ],
)
def test_a_killed_rank_is_named_on_all_others(job):
    on_backend(job, victims=[CULPRIT])


def _misbehave_in_subgroups():
    """Each fails a group of its own, whose ranks are not numbered as the job's."""
    rank, soon = dist.get_rank(), timedelta(seconds=0.2)

    def expect(kind, words, call, *, callers=(1, 2, 3, 4), ranks=(CULPRIT,)):
        group = dist.new_group([1, 2, 3, 4])
        meet()
        if rank in callers:
            with pytest.raises(kind, match=words) as caught:
                call(group)
            assert caught.value.ranks == ranks
        dist.barrier()
        dist.destroy_process_group(group)

    def with_a_new_timeout(group):
        work = dist.barrier(group, async_op=True)
        with pytest.raises(bucketline.CollectiveTimeout):
            work.wait(timedelta(milliseconds=1))  # after which the call has surely begun
        meet([1, 2, 4])
        group.set_timeout(soon)
        work.wait()

    def abort_on_the_culprit(group):
        if rank == CULPRIT:
            dist.distributed_c10d._abort_process_group(dist.new_group([CULPRIT], **alone))
            group.abort()
            raise bucketline.PeerError("aborted", [CULPRIT])
        dist.barrier(group)

    alone = {"use_local_synchronization": True}
    # Only one rank makes these calls, since a second could be later than the timeout.
    for call in (
        lambda group: dist.monitored_barrier(group, soon),
        lambda group: group.barrier(timeout=soon).wait(),
    ):
        words = "not made the call|no answer comes"  # the latter from a rank that is paused
        expect(bucketline.CollectiveTimeout, words, call, callers=[1], ranks=(2, 3, 4))
    words = "rank 3 .* has not made the call"
    expect(bucketline.CollectiveTimeout, words, with_a_new_timeout, callers=[1, 2, 4])
    expect(
        bucketline.MismatchError,
        "disagree",
        lambda group: dist.all_reduce(torch.ones(1 + (rank == CULPRIT)), group=group),
    )
    expect(bucketline.PeerError, "aborted", abort_on_the_culprit)


def test_timeouts_mismatches_and_aborts_name_the_rank_and_stay_in_their_group():
    on_backend(_misbehave_in_subgroups, world_size=5)


def _resources():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))  # noqa: PTH208


def _leave_with_a_receive_pending():
    """Only a call that needs the rank which left fails."""
    group = dist.new_group()
    if dist.get_rank() == 0:
        unmatched = dist.irecv(torch.ones(1), 1, group, tag=1)
        dist.destroy_process_group(group)
        with pytest.raises(bucketline.Error, match="destroyed"):
            unmatched.wait()
    else:
        with pytest.raises(bucketline.PeerError, match=r"rank 0 .* closed .* without matching"):
            dist.send(torch.ones(1), 0, group, tag=2)


def _make_and_destroy_groups():
    def use_a_group():
        group, tensor = dist.new_group(), torch.ones(200_000)
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
        dist.all_reduce(tensor, group=group, async_op=True)
        dist.destroy_process_group(group)
        assert tensor.eq(2).all()
        return group

    use_a_group()
    before = _resources()
    groups = [use_a_group() for _ in range(5)]
    # A thread that has been joined stays listed for a moment, and may have been counted before.
    deadline = time.monotonic() + 60
    while not all(map(operator.le, _resources(), before)):
        assert time.monotonic() < deadline, (_resources(), before)
        time.sleep(0.01)
    with pytest.raises(bucketline.Error, match="closed"):
        groups[0].allreduce(torch.ones(1))

    def abort_during_the_call():
        while not blocked.context.is_busy:
            time.sleep(0.01)
        dist.distributed_c10d._abort_process_group(blocked)

    # Both would raise CollectiveTimeout if they waited for the group's timeout.
    blocked, aborter = dist.new_group(), threading.Thread(target=abort_during_the_call)
    if dist.get_rank() == 0:
        aborter.start()
    with pytest.raises(bucketline.PeerError, match="aborted"):
        dist.recv(torch.ones(1), group=blocked)
    aborter.join() if dist.get_rank() == 0 else dist.destroy_process_group(blocked)
    dist.barrier()
    _leave_with_a_receive_pending()


def test_destroying_a_group_ends_its_calls_and_frees_everything():
    on_backend(_make_and_destroy_groups, world_size=2)


def _destroy_while_handling_an_exception():
    """Rank 1 makes its call only after rank 0 has begun to destroy the group."""
    for kind in (StopIteration, KeyboardInterrupt, ValueError):
        group, tensor = dist.new_group(), torch.ones(1)
        time.sleep(0.1 * dist.get_rank())
        try:
            raise kind
        except kind:
            work = dist.all_reduce(tensor, group=group, async_op=True)
            dist.destroy_process_group(group)
        assert work.wait() and tensor == 2


def test_destroying_a_group_in_an_except_block_still_waits():
    on_backend(_destroy_while_handling_an_exception, world_size=2)


def _fail_however_the_call_is_made():
    ways = [
        lambda tensor, group: dist.all_reduce(tensor, group=group, async_op=True),
        lambda tensor, group: dist.all_reduce(
            tensor.as_subclass(Image), group=group, async_op=True
        ),
        lambda tensor, group: group.allreduce(tensor),
    ]
    for way in ways:
        work = way(torch.ones(1 + dist.get_rank()), dist.new_group())
        future = work.get_future()
        with pytest.raises(bucketline.MismatchError):
            work.wait()
        assert future.done() and work.is_completed() and not work.is_success()
        for wait in (future.wait, functools.partial(torch.futures.wait_all, [future])):
            with pytest.raises(RuntimeError, match="the ranks disagree"):
                wait()


def test_a_work_reports_a_failure_however_the_call_was_made():
    on_backend(_fail_however_the_call_is_made, world_size=2)
