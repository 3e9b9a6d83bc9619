"""The hook blocks only once autograd has ended, and completes every future that DDP waits for."""

import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import bucketline
from bucketline._hook import receiver
from hook.harness import (
    WAYS,
    Mlp,
    assert_close,
    assert_identical,
    batch,
    hooked,
    like_stock,
    seeded,
    sgd,
    train,
    watching_all_reduces,
)
from hook.models import Interleaved
from hook.references import assert_delayed, delayed
from ranks import run_ranks


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group):
        context.group = group
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.clone(), group=context.group)
        return total, None


class LateCollective(Mlp):
    """Only rank 0 uses the first layer, so the others have all their buckets before the sum."""

    group = None

    def forward(self, x):
        x = self.first(x) if dist.get_rank() == 0 else x.repeat(1, 2).requires_grad_()
        return self.last(self.middle(_SumInBackward.apply(x, self.group)))


def _a_collective_after_the_last_bucket():
    LateCollective.group = dist.new_group()
    unused, run = {"find_unused_parameters": True}, functools.partial(train, steps=12)
    for way in WAYS:
        like_stock(LateCollective, run, way=way, ddp=unused, timeout=10)
    stale = hooked(LateCollective(), "bare", unused, staleness=1, warmup_steps=0, timeout=10)
    run(stale)
    assert bucketline.state_of(stale).report().steps == 12


def test_connecting_waiting_and_planning_all_come_after_autograd():
    run_ranks(2, _a_collective_after_the_last_bucket)


def _a_long_tail():
    ddp = hooked(Mlp(), plan="single")

    def loss(model, step):
        inputs = batch(step).requires_grad_()
        # Autograd runs what was made earliest last, and so after every parameter.
        (early := inputs * 1).register_hook(lambda _: time.sleep(0.01))
        return model(early).sum()

    train(ddp, 2, loss)
    with watching_all_reduces(ddp) as calls:
        train(ddp, 3, loss)
    assert [call["is_awaited_soon"] for call in calls] == [False] * 3
    with mock.patch.object(receiver, "_SHORT_TAIL", 60), watching_all_reduces(ddp) as calls:
        train(ddp, 3, loss)
    assert [call["is_awaited_soon"] for call in calls] == [True] * 3


def test_the_last_group_leaves_at_once_if_autograd_has_more_to_do():
    run_ranks(2, _a_long_tail)


class Twice(Mlp):
    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.middle, x, use_reentrant=True)
        return self.last(x)


def _static_graph_later():
    def run(ddp):
        ddp._set_static_graph()
        return train(ddp)

    for way in WAYS:
        for unused in (True, False):
            like_stock(Twice, run, way=way, ddp={"find_unused_parameters": unused})
    stale = hooked(seeded(Interleaved), staleness=1, warmup_steps=0)
    assert_delayed(run(stale), delayed(Interleaved, 6, 2), 2)
    assert bucketline.state_of(stale).report().steps == 6


def test_static_graph_may_be_set_after_wrapping():
    run_ranks(2, _static_graph_later, timeout=120)


def _resumes_with_another_count():
    def resumed(saved, flipped):
        model = seeded(Interleaved)
        model.load_state_dict(saved[0])
        extra = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        model.register_parameter("extra", extra)
        ddp = hooked(model, "bare", {"static_graph": True}, **options)
        bucketline.state_of(ddp).load_state_dict(saved[1] | {"pending": saved[1]["pending"] | more})
        # DDP has counted its parameters by now, and the hook has not.
        extra.requires_grad = flipped
        history = train(ddp, range(4, 7), optimizer=torch.optim.SGD(ddp.parameters(), 0.1))
        assert bucketline.state_of(ddp).report().steps == 7
        return history

    options, more = {"staleness": 1, "warmup_steps": 2}, {"extra": torch.zeros(1)}
    first = hooked(seeded(Interleaved), ddp={"static_graph": True}, **options)
    train(first, 4)
    saved = (first.module.state_dict(), bucketline.state_of(first).state_dict())
    assert_identical(resumed(saved, flipped=True), resumed(saved, flipped=False))


def test_a_resumed_pipeline_does_not_depend_on_counting_parameters():
    run_ranks(2, _resumes_with_another_count, timeout=120)


def _hook_around_ours():
    def doubled(state, bucket):
        future = torch.futures.Future()
        chained = bucketline.comm_hook(state, bucket).then(lambda each: each.value() * 2)
        future.set_result(chained.wait() / 2)
        return future

    def failing(state, bucket):
        return bucketline.comm_hook(state, bucket).then(lambda each: {}["a typo"])

    expected = train(DistributedDataParallel(seeded(Mlp)))
    ddp = DistributedDataParallel(seeded(Mlp))
    ddp.register_comm_hook(bucketline.HookState(), doubled)
    assert_close(train(ddp, optimizer=sgd(ddp)), expected)

    ddp = DistributedDataParallel(seeded(Interleaved))
    ddp.register_comm_hook(bucketline.HookState(), doubled)
    with pytest.raises(RuntimeError, match="would never end; chain on it with then"):
        train(ddp)

    ddp = DistributedDataParallel(seeded(Mlp))
    ddp.register_comm_hook(bucketline.HookState(), failing)
    with pytest.raises(KeyError, match="a typo"):
        train(ddp)


def _copying_hook():
    @functools.wraps(bucketline.comm_hook)
    def copying(state, bucket):
        return bucketline.comm_hook(state, bucket).then(lambda each: each.value().clone())

    expected = train(DistributedDataParallel(seeded(Mlp)))
    ddp = DistributedDataParallel(seeded(Mlp), bucket_cap_mb=1e-6)
    ddp.register_comm_hook(bucketline.HookState(), copying)
    assert_close(train(ddp), expected)


def test_a_hook_around_ours_sees_only_finished_averages():
    run_ranks(2, _copying_hook)


def test_a_hook_around_ours_may_wait_for_the_last_bucket_and_never_hangs():
    run_ranks(1, _hook_around_ours, timeout=120)
