"""The hook trains like stock DDP, however DDP cuts and orders its buckets."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import bucketline
from hook.harness import (
    TWO_RANKS,
    Mlp,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    each_way_and_plan,
    hooked,
    like_stock,
    loss_of,
    on_2_and_3_ranks,
    seeded,
    train,
    watching_all_reduces,
)
from hook.models import ChannelsLast, Interleaved, Sparse, loss_with_unused
from ranks import run_ranks


def _plain():
    for case in each_way_and_plan():
        # Step 0 has a single bucket, and the five others have six each.
        assert len(like_stock(**case)) == (1 + 5 * 6 if case["plan"] == "wfbp" else 6)
        assert len(like_stock(ddp={"bucket_cap_mb": 25}, **case)) == 6
        like_stock(ddp={"gradient_as_bucket_view": True}, **case)
    assert_same_on_all_ranks(train(hooked(seeded(Mlp)), 14))


@pytest.mark.parametrize("ranks", [1, TWO_RANKS, 3])
def test_each_way_and_plan_matches_stock_with_the_expected_collectives(ranks):
    run_ranks(ranks, _plain)


def _default_buckets():
    layers = [nn.Linear(8, 300), *(nn.Linear(300, 300) for _ in range(3))]
    ddp = bucketline.wrap(nn.Sequential(*layers), plan="wfbp")
    train(ddp, 3)
    return [group.parameters for group in bucketline.state_of(ddp).report().groups]


def test_wrap_keeps_small_parameters_with_their_neighbours():
    groups = run_ranks(2, _default_buckets)[0]
    assert [sorted(group) for group in groups] == [
        [f"{n}.bias", f"{n}.weight"] for n in (3, 2, 1, 0)
    ]


def _dtypes():
    for case in each_way_and_plan():
        calls = like_stock(Interleaved, **case)
        assert len(calls) == (3 + 5 * 9 if case["plan"] == "wfbp" else 3 * 6)
    like_stock(Interleaved, functools.partial(train, steps=14))


@on_2_and_3_ranks
def test_interleaved_and_complex_dtypes(ranks):
    run_ranks(ranks, _dtypes)


class OnlySparse(nn.Embedding):
    def __init__(self):
        super().__init__(20, 8, sparse=True)

    def forward(self, x):
        return super().forward((x[:, 0].abs() * 7).long() % 20)


def train_sparse(model):
    history = train(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    assert any(each.is_sparse for each in history[-2])
    return [[each.to_dense() for each in step] for step in history]


def _layouts():
    for case in each_way_and_plan():
        like_stock(ChannelsLast, **case)
        like_stock(Sparse, train_sparse, **case)
    assert len(like_stock(Sparse, train_sparse, plan="single")) == 6
    assert like_stock(OnlySparse, train_sparse) == []


@on_2_and_3_ranks
def test_channels_last_and_sparse_gradients(ranks):
    run_ranks(ranks, _layouts)


class SharedWithSparse(Sparse):
    """The sum hands one tensor to both branches. Stock DDP divides it in place, under `before`."""

    def forward(self, x):
        return self.after(self.before(x) + self.table(torch.arange(5)))


def _shared_with_sparse():
    alone, ddp = seeded(SharedWithSparse), hooked(seeded(SharedWithSparse))
    for step in range(3):
        alone.zero_grad()
        ddp.zero_grad()
        ((loss_of(alone, step, 0) + loss_of(alone, step, 1)) / 2).backward()
        loss_of(ddp, step).backward()
        for ours, expected in zip(ddp.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad.to_dense(), expected.grad.to_dense())


def test_a_sparse_gradient_that_shares_its_values_spoils_no_other():
    run_ranks(2, _shared_with_sparse)


def _unused():
    run = functools.partial(train, loss=loss_with_unused)
    for case in each_way_and_plan():
        for views in (False, True):
            ddp = {"find_unused_parameters": True, "gradient_as_bucket_view": views}
            assert len(like_stock(Mlp, run, ddp=ddp, **case)) == (
                36 if case["plan"] == "wfbp" else 6
            )


@on_2_and_3_ranks
def test_unused_parameters(ranks):
    run_ranks(ranks, _unused)


def _static_graph():
    static = {"static_graph": True}
    never_used = functools.partial(train, loss=functools.partial(loss_of, skip=True))
    for case in each_way_and_plan():
        calls = like_stock(Interleaved, ddp=static, **case)
        assert len(calls) == (2 * 3 + 4 * 9 if case["plan"] == "wfbp" else 3 * 6)
        like_stock(Mlp, never_used, ddp=static, **case)
        like_stock(Sparse, train_sparse, ddp=static, **case)
    if "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters:
        # Several buckets of one dtype, from the first pass on.
        calls = like_stock(ddp={**static, "bucket_cap_mb_list": [1e-6]}, plan="single")
        assert len(calls) == 6 + 5


@on_2_and_3_ranks
def test_static_graph_whose_first_pass_marks_no_bucket_last(ranks):
    run_ranks(ranks, _static_graph)


def _miscounted():
    def partly_frozen():
        model = Interleaved()
        model.layers[0].bias.requires_grad_(False)
        return model

    def thaw(ddp):
        ddp.module.layers[0].bias.requires_grad_(True)
        return train(ddp)

    def freeze(ddp):
        ddp.module.layers[1].requires_grad_(False)
        ddp.module.layers[3].requires_grad_(False)
        return train(ddp)

    like_stock(partly_frozen, thaw, way="bare", ddp={"static_graph": True})
    like_stock(Interleaved, freeze, way="bare", ddp={"static_graph": True})


def test_static_graph_with_requires_grad_changed_after_wrapping():
    run_ranks(2, _miscounted)


class Checkpointed(Mlp):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        for layer in (self.first, self.middle, self.last):
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=self.reentrant).tanh()
        return x


def _checkpointing():
    for case in each_way_and_plan():
        for reentrant in (True, False):
            calls = like_stock(functools.partial(Checkpointed, reentrant), **case)
            assert len(calls) == (31 if case["plan"] == "wfbp" else 6)


@on_2_and_3_ranks
def test_activation_checkpointing(ranks):
    run_ranks(ranks, _checkpointing)


def _compiled():
    expected = train(DistributedDataParallel(seeded(Mlp)))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    ddp = bucketline.wrap(seeded(Mlp), plan="wfbp", bucket_cap_mb=1e-6)
    compiled = torch.compile(ddp, backend=backend)
    with watching_all_reduces(ddp) as calls:
        assert_close(train(compiled), expected)
    assert (len(graphs), len(calls)) == (1, 31)
    assert bucketline.state_of(compiled) is bucketline.state_of(ddp)

    inner = bucketline.wrap(torch.compile(seeded(Mlp), backend="aot_eager"))
    assert_close(train(inner), expected)
    assert "last.bias" in bucketline.state_of(inner).report().groups[0].parameters

    outer = torch.compile(DistributedDataParallel(seeded(Mlp)), backend="eager")
    state = bucketline.attach(outer)
    whole_step = torch.compile(lambda x: outer(x).square().mean().backward(), backend="eager")
    whole_step(batch(0))
    assert_close([each.grad for each in outer.parameters()], expected[0])
    assert state.report().steps == 1


def test_torch_compile_keeps_fine_buckets_and_one_graph():
    run_ranks(2, _compiled)
