"""Training with `overlap_forward` under a plan that defers, which local ranks would not choose."""

import contextlib
import itertools
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline import _planning
from bucketline._hook.ddp.layout import BucketLayout
from bucketline._hook.delivery.deferred import Deferred
from hook.harness import (
    assert_close,
    assert_same_on_all_ranks,
    hooked,
    loss_of,
    seeded,
    weights,
)

STEPS = 20


class Tied(nn.Module):
    """Attention uses a weight without calling its module, and the LSTM keeps its own in a list."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 16)
        self.attention = nn.MultiheadAttention(16, 2)
        self.norm = nn.LayerNorm(16)
        self.lstm = nn.LSTM(16, 16)
        self.head = nn.Linear(16, 40)
        self.head.weight = self.table.weight

    def forward(self, x):
        x = self.table((x.abs() * 11).long() % 40)
        x = self.norm(x + self.attention(x, x, x)[0])
        return self.head(self.lstm(x)[0])


def write_plan(model, path, shares=(0, 1, 0.5, 1, 1), algorithm="direct"):
    """Groups of up to two parameters of one dtype, with these deferred shares in turn."""
    named = [each for each in model.named_parameters() if each[1].requires_grad][::-1]
    buckets = tuple(BucketLayout((), (each,), (name,)).describe() for name, each in named)
    runs = itertools.groupby(range(len(buckets)), lambda at: (at // 2, buckets[at].dtype))
    members = [tuple(run) for _, run in runs]
    groups = tuple(
        _planning.Group(own, 0, algorithm, share, len(members) - number)
        for number, (own, share) in enumerate(zip(members, itertools.cycle(shares)))
    )
    workload = _planning.Workload(type(model).__name__, buckets)
    network = _planning.Network(dist.get_world_size() if dist.is_initialized() else 2)
    _planning.save_profile(
        _planning.Profile(workload, network, _planning.Plan("auto", groups)), path
    )
    return path


def deferring(model, way="wrap", ddp=(), shares=(0, 1, 0.5, 1, 1), **options):
    with tempfile.TemporaryDirectory() as folder:
        plan = write_plan(model, f"{folder}/plan.json", shares)
        return hooked(model, way, ddp, plan=plan, overlap_forward=True, **options)


def _updates(delivery):
    return sum(len(group.updating) for group in delivery._step.groups)


def pending(ddp):
    """How many parameters' updates are deferred now. Asking forces none."""
    hook = bucketline.state_of(ddp)._hook
    return _updates(hook._delivery) if hook else 0


@contextlib.contextmanager
def counting_deferred_steps():
    """Yields a list that gains how many updates are pending when a forward pass has begun."""
    counts, begin = [], Deferred.begin_forward

    def counting(delivery, **options):
        counts.append(_updates(delivery))
        begin(delivery, **options)

    with mock.patch.object(Deferred, "begin_forward", counting):
        yield counts


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def usual_loop(ddp, make_optimizer=sgd, after_step=lambda step, optimizer: None, loss=loss_of):
    """Returns what `after_step` returned, with each step's loss and norm."""
    optimizer, seen = make_optimizer(list(ddp.parameters())), []
    for step in range(STEPS):
        value = loss(ddp, step)
        value.backward()
        norm = nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
        optimizer.step()
        seen.append((value.detach(), norm, after_step(step, optimizer)))
        optimizer.zero_grad()
    return seen


def like_stock(
    run, make_model=Tied, *, deferred_steps=STEPS - 4, ddp=(), close=assert_close, **options
):
    """`run` sees what it sees under stock DDP, and at least so many of its steps were deferred."""
    stock = DistributedDataParallel(seeded(make_model), **dict(ddp))
    expected = run(stock), weights(stock)
    ours = deferring(seeded(make_model), ddp=ddp, **options)
    with counting_deferred_steps() as counts:
        actual = run(ours), weights(ours)
    close(actual, expected)
    assert_same_on_all_ranks([each.cpu() for each in actual[1]])
    assert sum(map(bool, counts)) >= deferred_steps, (
        counts,
        str(bucketline.state_of(ours).report()),
    )
    bucketline.state_of(ours).close()
    assert {type(each) for each in ours.parameters()} == {type(each) for each in stock.parameters()}
    return ours, counts
