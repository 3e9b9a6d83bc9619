"""DDP modules whose buckets come in an order that differs by rank, as stock DDP allows."""

import functools
import socket
from unittest import mock

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import bucketline
from bucketline._hook import receiver
from hook.deferring import deferring
from hook.harness import Mlp, assert_close, batch, hooked, loss_of, seeded, sgd, weights
from ranks import run_ranks

STEPS = 10  # by then the tuner has settled


def stock(model, ddp):
    return DistributedDataParallel(model, **ddp)


def ours(make=hooked, **options):
    return lambda model, ddp: make(model, ddp=ddp, timeout=20, **options)


def _modules(makers, groups=None, **ddp):
    groups = groups or [dist.new_group() for _ in makers]
    return [
        make(seeded(functools.partial(Mlp, 8 + number)), {"process_group": group, **ddp})
        for number, (make, group) in enumerate(zip(makers, groups, strict=True))
        if group != dist.GroupMember.NON_GROUP_MEMBER
    ]


def _train(modules, backward, steps=STEPS):
    optimizers = [sgd(each) for each in modules]
    for step in range(steps):
        backward(modules, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [weights(each) for each in modules]


def _in_one_order(modules, step):
    sum(loss_of(each, step) for each in modules).backward()


def _reversed_on_rank_1(modules, step):
    _in_one_order(modules[::-1] if dist.get_rank() == 1 else modules, step)


def _reversed_after_step_1(modules, step):
    """Stock DDP blocks in the forward pass that rebuilds its buckets."""
    (_reversed_on_rank_1 if step > 1 else _in_one_order)(modules, step)


def _same_in_any_order(makers, backward, **ddp):
    expected = _train(_modules(makers, **ddp), _in_one_order)
    modules = _modules(makers, **ddp)
    assert_close(_train(modules, backward), expected)
    return modules


def _with_short_tails(body):
    with mock.patch.object(receiver, "_SHORT_TAIL", 60):  # as if each expected to wait at once
        body()


def _orders():
    bare, stale = ours(way="bare"), ours(staleness=1, warmup_steps=3)
    compressed = ours(compression="int8", deterministic=True)
    for makers in [(ours(), ours()), (ours(), stock, bare), (stale, compressed)]:
        _same_in_any_order(makers, _reversed_after_step_1)
    _same_in_any_order((ours(deferring), ours(deferring), ours()), _reversed_after_step_1)
    # These never rebuild their buckets, so the order may differ while they connect and first plan.
    for makers in [(bare, bare), (bare, stale, stock, ours(way="bare", staleness=1))]:
        _same_in_any_order(makers, _reversed_on_rank_1, find_unused_parameters=True)


def test_modules_may_end_one_pass_in_any_order():
    run_ranks(2, _with_short_tails, _orders)


def _overlapping_groups():
    def run(make, backward):
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        return _train(_modules([make] * 3, groups, find_unused_parameters=True), backward)

    expected = run(stock, _reversed_on_rank_1)
    for way in ("wrap", "bare"):
        assert_close(run(ours(way=way), _reversed_on_rank_1), expected)


def test_modules_on_groups_that_form_a_cycle():
    run_ranks(3, _with_short_tails, _overlapping_groups)


def _one_by_one_on_rank_1(modules, step):
    losses = [loss_of(each, step) for each in modules]
    for loss in losses[::-1] if dist.get_rank() == 1 else [sum(losses)]:
        loss.backward()


def _nested_on_rank_1(modules, step):
    first, second = modules
    inputs = batch(step).requires_grad_()
    loss = loss_of(first, step)
    is_nested = dist.get_rank() == 1 and step > 1
    output = checkpoint(second, inputs, use_reentrant=True) if is_nested else second(inputs)
    (loss + output.square().mean()).backward()


def _passes():
    for makers in [(ours(), ours()), (stock, ours()), (ours(), ours(staleness=1))]:
        modules = _same_in_any_order(makers, _one_by_one_on_rank_1)
        state = bucketline.state_of(modules[1])
        state.flush()
        assert state.report().predicted_step_ms is not None
    _same_in_any_order((ours(), ours()), _nested_on_rank_1)


def test_one_rank_may_take_in_several_passes_what_another_takes_in_one():
    run_ranks(2, _with_short_tails, _passes)


def _clipping_each_at_once(modules, step):
    """Rank 1 needs a module's norm before it begins the other's backward pass."""
    losses = [loss_of(each, step) for each in modules]
    if dist.get_rank() == 0:
        sum(losses).backward()
    for module, loss in zip(modules[::-1], losses[::-1], strict=True):
        if dist.get_rank() == 1:
            loss.backward()
        clip_grad_norm_(module.parameters(), 0.1)


def _later_rounds(add_hook):
    """Whichever of two modules a rank waits for first, the other's rounds must go on."""
    make = ours(add_hook, way="bare" if add_hook is hooked else "wrap")
    for backward in (_one_by_one_on_rank_1, _clipping_each_at_once):
        expected = _train(_modules([stock, stock]), backward)
        for makers in [(make, make), (make, stock), (stock, make)]:
            assert_close(_train(_modules(makers), backward), expected)


@pytest.mark.parametrize("make", [hooked, deferring], ids=["connecting", "overlap_forward"])
def test_several_passes_beside_one_while_a_hook_needs_several_rounds(make):
    run_ranks(2, _later_rounds, make)


def _over_a_tcp_store():
    """As under torchrun. Its one client serves all groups, and a blocked call would hold it."""
    rank, port = dist.get_rank(), [None]
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))  # the store's own takes all interfaces
        address, own = listener.getsockname(), {"master_listen_fd": listener.detach()}
        store = dist.TCPStore(*address, is_master=True, wait_for_workers=False, **own)
        port = [store.port]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", *port), rank=rank, world_size=2
    )
    _same_in_any_order([ours(way="bare")] * 2, _one_by_one_on_rank_1)
    dist.barrier()


def test_two_hooks_connect_at_once_over_one_tcp_store():
    run_ranks(2, _over_a_tcp_store)


def _on_one_group():
    expected = _train(_modules([stock] * 3, [None] * 3), _in_one_order, steps=3)
    actual = _train(_modules([ours(way="bare")] * 3, [None] * 3), _in_one_order, steps=3)
    assert_close(actual, expected)


def test_bare_hooks_on_one_process_group_connect_in_turn():
    run_ranks(2, _on_one_group)


def _beside_a_static_graph():
    for way in ("wrap", "bare"):
        results = []
        for backward in (_in_one_order, _reversed_on_rank_1):
            modules = _modules([ours(way=way)], static_graph=True)
            modules += _modules([ours(way=way)], find_unused_parameters=True)
            results.append(_train(modules, backward))
        assert_close(*results)


def test_a_static_graphs_first_pass_lets_other_modules_finish():
    run_ranks(2, _with_short_tails, _beside_a_static_graph)
