"""Small models, and training them with stock DDP and with the hook."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline._comm.context import Context
from bucketline._hook.tuning.probe import Probe
from bucketline._hook.tuning.profiler import Profiler
from prerequisites import needs

ONE_BUCKET_EACH = 1e-6
WAYS = ("wrap", "attach", "bare")

# Only the core treats two ranks differently, so the quick set leaves them out.
TWO_RANKS = pytest.param(2, marks=needs(True, "more time"))
on_2_and_3_ranks = pytest.mark.parametrize("ranks", [TWO_RANKS, 3])


def each_way_and_plan():
    for way in WAYS:
        for plan in ("wfbp", "single"):
            yield {"way": way, "plan": plan}


class Mlp(nn.Module):
    """Six parameters, of which the middle layer's are used unless `skip` says otherwise."""

    def __init__(self, width=16):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.middle = nn.Linear(width, width)
        self.last = nn.Linear(width, 4)

    def forward(self, x, skip=False):
        x = self.first(x).tanh()
        return self.last(x if skip else self.middle(x).tanh())


def seeded(make_model):
    torch.manual_seed(0)
    return make_model()


def batch(step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(model, step, rank=None, **arguments):
    return model(batch(step, rank), **arguments).square().mean()


def hooked(model, way="wrap", ddp=(), **options):
    """A DDP module with the hook, put on in one of the three ways."""
    arguments = {"bucket_cap_mb": ONE_BUCKET_EACH, **dict(ddp)}
    options.setdefault("timeout", 60)
    if way == "wrap":
        return bucketline.wrap(model, **arguments, **options)
    module = DistributedDataParallel(model, **arguments)
    if way == "attach":
        bucketline.attach(module, **options)
    else:
        module.register_comm_hook(bucketline.HookState(**options), bucketline.comm_hook)
    return module


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def weights(model):
    return [each.detach().clone() for each in model.parameters()]


def train(model, steps=6, loss=loss_of, optimizer=None):
    """Each step's gradients, then the final weights. `steps` is a count or a range."""
    optimizer = optimizer or sgd(model)
    history = []
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        history.append(gradients(model))
        optimizer.step()
    return [*history, weights(model)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    for each in values:
        assert_identical(each, value)


@contextlib.contextmanager
def watching_all_reduces(ddp=None):
    """Yields a list that gains the options of each all-reduce of gradients.

    It watches the hook of `ddp`, and those that connect meanwhile.
    """
    calls = []

    connect = Context.__init__

    def watch(context):
        run = context.run

        def watched(collective, tensors=None, **options):
            # Probes and control messages pass a tuple or a lone tensor.
            if isinstance(tensors, list):
                calls.append({"tensors": len(tensors), **options})
            return run(collective, tensors, **options)

        stack.enter_context(mock.patch.object(context, "run", watched))

    def connect_and_watch(context, *arguments, **options):
        connect(context, *arguments, **options)
        watch(context)

    with contextlib.ExitStack() as stack, mock.patch.object(Context, "__init__", connect_and_watch):
        if ddp is not None:
            watch(bucketline.state_of(ddp)._hook.context)
        yield calls


@contextlib.contextmanager
def on_network(network):
    """Hooks profile their model for real meanwhile, and are told of this network."""
    with (
        mock.patch.object(Probe, "network", return_value=network),
        mock.patch.object(Profiler, "_has_spare_core", return_value=network.spare_core),
    ):
        yield


_UNDER_STOCK = []  # cases with their results, since Gloo takes most of a test's time


def _under_stock(make_model, run, ddp):
    parts = (make_model, run)
    case = [(f.func, f.args, f.keywords) if isinstance(f, functools.partial) else f for f in parts]
    for known, result in _UNDER_STOCK:
        if known == (case, ddp):
            return result
    arguments = {"bucket_cap_mb": ONE_BUCKET_EACH, **ddp}
    result = run(DistributedDataParallel(seeded(make_model), **arguments))
    _UNDER_STOCK.append(((case, ddp), result))
    return result


def like_stock(make_model=Mlp, run=train, *, way="wrap", ddp=(), **options):
    """Asserts that `run` gives the same with the hook as without. Returns the hook's calls."""
    expected = _under_stock(make_model, run, dict(ddp))
    with watching_all_reduces() as calls:
        actual = run(hooked(seeded(make_model), way, ddp, **options))
    assert_close(actual, expected)
    return calls
