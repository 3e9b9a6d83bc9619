"""The hook over the GPU path, with a model that is on the CPU."""

import copy
import functools
import os
import pickle
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline import _streams
from bucketline._comm import launch_order
from bucketline._hook.tuning import gpu_set_up
from cuda_build import needs_nvcc
from hook.harness import Mlp, assert_close, batch, gradients, hooked, train
from python_on_stand_in import (
    controls,
    group_of,
    keep_stream_order,
    let_host_run_ahead,
    load_stand_in,
    run_on_stand_in,
    share_a_gpu,
)
from ranks import run_ranks

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def _fails_behind_the_step():
    load_stand_in()
    for name in ("flush", "state_dict", "weights", "forward", "evaluation"):
        ddp = hooked(Mlp())
        state = bucketline.state_of(ddp)
        train(ddp, 2)
        state.flush()
        copied = pickle.dumps(ddp.module)
        assert b"bucketline" not in copied and pickle.loads(copied).state_dict()

        controls().stand_in_hold_devices_and_let_aborts_free_peers()
        train(ddp, 1)
        state._hook.context.abort("its link broke")
        asks = {
            "flush": state.flush,
            "state_dict": state.state_dict,
            "weights": ddp.module.state_dict,
            "forward": lambda ddp=ddp: ddp(batch(0)),
            "evaluation": torch.no_grad()(lambda ddp=ddp: ddp(batch(0))),
        }
        with pytest.raises(bucketline.PeerError, match="its link broke"):
            asks[name]()
        state.close()
        with pytest.raises(bucketline.PeerError):
            state.state_dict()
        controls().stand_in_let_devices_run()


@needs_nvcc
def test_a_failure_behind_the_last_step_is_raised_before_anything_is_saved():
    run_ranks(1, _fails_behind_the_step)


def _lanes():
    load_stand_in()
    for options, lanes in [({}, 1), ({"lanes": 2}, 2), ({"plan": "asc-wfbp"}, 2)]:
        before = controls().stand_in_allocated_bytes(0)
        state = bucketline.state_of(hooked(Mlp(), **options))
        assert controls().stand_in_allocated_bytes(0) - before == 128 << 20
        assert state._hook.context.lanes == lanes


@needs_nvcc
def test_set_up_takes_lane_0_and_a_second_needs_asking():
    run_ranks(1, _lanes)


@pytest.mark.parametrize(
    ("options", "given", "backend", "result"),
    [
        ({}, None, None, None),
        ({"lanes": 1, "plan": "asc-wfbp"}, None, None, None),
        ({"lanes": 2, "overlap_forward": True}, None, None, None),
        ({"lanes": 2, "staleness": 1}, None, None, None),
        ({"lanes": 2}, None, None, "1"),
        ({"plan": "asc-wfbp"}, None, {"name": lambda: "gloo"}, "1"),
        ({"lanes": 2}, "0", None, "0"),
        ({"lanes": 2}, None, {"name": lambda: "nccl", "_is_initialized": lambda: False}, "1"),
        ({"lanes": 2}, None, {"name": lambda: "nccl", "_is_initialized": lambda: True}, None),
        ({"lanes": 2}, None, {"name": lambda: "nccl2"}, None),
    ],
)
def test_the_launch_order_is_bound_only_for_lanes_and_in_time(options, given, backend, result):
    group = mock.Mock(_device_types=[torch.device("cuda")])
    group._get_backend.return_value = types.SimpleNamespace(**backend or {})
    with (
        mock.patch.dict(os.environ, {VARIABLE: given} if given else {}, clear=True),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        mock.patch.dict(dist.distributed_c10d._world.pg_map, {group: None} if backend else {}),
    ):
        bucketline.HookState(**options)
        assert os.environ.get(VARIABLE) == result


def _wrapped(comm, make_model, **options):
    """Ranks that are threads share torch's generator, so DDP's broadcast makes them equal."""
    keep_stream_order()
    return bucketline.wrap(make_model(), process_group=group_of(comm), timeout=60, **options)


def _meet(comm):
    """A barrier that does not wait for the device."""
    comm.barrier(async_op=True).wait()


def _step(ddp, rank):
    ddp.zero_grad()
    ddp(batch(0, rank)).square().mean().backward()


def _broadcasts_beside_stale_gradients(comm, exported):
    """`comm` stands for torch's own NCCL, which broadcasts the buffers before each forward pass."""
    os.environ.update(exported)
    dist.is_nccl_available = lambda: True
    ddp = _wrapped(comm, Mlp, plan="wfbp", bucket_cap_mb=1e-6, staleness=1, warmup_steps=2)
    comm.broadcast(buffers := torch.ones(4))
    for _ in range(9):
        _step(ddp, comm.rank)
    hook = bucketline.state_of(ddp)._hook
    hook.flush()
    comm.barrier()
    let_host_run_ahead()
    controls().stand_in_hold_devices_and_starve_first_lane()
    _meet(comm)
    _step(ddp, comm.rank)
    comm.broadcast(buffers)
    _meet(comm)
    _streams.current(buffers.device).synchronize()
    arrived = sum(each.work.is_completed() for each in hook._sender._in_flight)
    sent = len(hook._sender._in_flight)
    _meet(comm)
    controls().stand_in_let_devices_run()
    hook.close()
    return arrived, sent


@needs_nvcc
@pytest.mark.parametrize(("exported", "arrived"), [({}, 0), ({VARIABLE: "1"}, 5)])
def test_a_broadcast_waits_for_our_gradients_only_if_launches_are_ordered(exported, arrived):
    body = functools.partial(_broadcasts_beside_stale_gradients, exported=exported)
    assert run_on_stand_in(2, body)[0] == (arrived, 6)


def _plain_wrap(comm):
    rank, counts = comm.rank, ("kernel_launches", "nccl_launches", "native_collectives")

    def tally():
        return [getattr(controls(), f"stand_in_{name}")(rank) for name in counts]

    coarse = _wrapped(comm, lambda: Mlp(512))
    assert coarse.bucket_bytes_cap_default and coarse.bucket_bytes_cap == 25 << 20
    assert bucketline.state_of(coarse)._hook.context.lanes == 1
    bucketline.state_of(coarse).close()

    ddp = _wrapped(comm, Mlp, bucket_cap_mb=1e-6)
    for _ in range(12):
        _step(ddp, rank)
    hook = bucketline.state_of(ddp)._hook
    network = hook.tuner.profile.network
    assert (set(network.curves), network.device) == ({"nccl"}, "cuda") and network.copy_per_byte
    hook.context.reduce_in_place(0)  # whatever set-up has found on this machine
    before = tally()
    _step(ddp, rank)
    groups = len(hook.tuner.plan.groups)
    assert [now - then for now, then in zip(tally(), before, strict=True)] == [groups, groups, 6]
    assert controls().stand_in_communicators(rank) == 2, "one for each hook"

    alone = copy.deepcopy(ddp.module)
    alone.zero_grad()
    (sum(alone(batch(0, each)).square().mean() for each in range(3)) / 3).backward()
    assert_close(gradients(ddp), gradients(alone))
    hook.close()


@needs_nvcc
def test_plain_wrap_has_ddps_buckets_and_reduces_each_group_in_place():
    run_on_stand_in(3, _plain_wrap)


def _runs_ahead(comm, options):
    """The devices are held, so they move only if the host waits for them."""
    ddp = _wrapped(comm, Mlp, plan="single", warmup_steps=2, **options)
    for _ in range(9):
        _step(ddp, comm.rank)
    state = bucketline.state_of(ddp)
    state.flush()
    comm.barrier()
    let_host_run_ahead()
    controls().stand_in_hold_devices_and_let_aborts_free_peers()
    comm.barrier()
    before = controls().stand_in_blocking_calls(comm.rank)
    for _ in range(12):
        _step(ddp, comm.rank)
    assert controls().stand_in_blocking_calls(comm.rank) == before
    assert not state._hook.recorder.steps[-1].end.query()
    comm.barrier()
    controls().stand_in_let_devices_run()
    state.close()


@needs_nvcc
@pytest.mark.parametrize("options", [{}, {"compression": "int8"}, {"staleness": 1}])
def test_the_host_runs_ahead_of_the_device(options):
    run_on_stand_in(2, functools.partial(_runs_ahead, options=options))


def test_small_tensors_are_fused_where_that_measures_faster():
    def seconds(_control, tensors, limit):
        return 0.5 if tensors[0].nbytes < min(limit, 256 << 10) else 1.0

    with mock.patch.object(gpu_set_up, "_time_group", seconds):
        assert gpu_set_up._fusion_limit(None, torch.ones(2 << 20)) == 128 << 10


def _two_lanes(comm, value):
    os.environ[VARIABLE] = value
    launch_order.is_binding.cache_clear()
    ddp = _wrapped(comm, Mlp, plan="asc-wfbp", bucket_cap_mb=1e-6)
    for _ in range(10):
        _step(ddp, comm.rank)
    alone = copy.deepcopy(ddp.module)
    alone.zero_grad()
    (sum(alone(batch(0, each)).square().mean() for each in range(2)) / 2).backward()
    assert_close(gradients(ddp), gradients(alone))
    communicators = controls().stand_in_communicators(comm.rank)
    bucketline.state_of(ddp).close()
    return communicators


@needs_nvcc
@pytest.mark.parametrize(("value", "opened"), [("1", 2), ("0", 1)])
def test_a_second_lane_opens_only_with_ordered_launches(value, opened):
    assert run_on_stand_in(2, functools.partial(_two_lanes, value=value)) == [opened] * 2


def _records_a_trace(path):
    share_a_gpu()
    model = Mlp()
    bucketline.record_trace(model, lambda: model(batch(0)).sum().backward(), path)
    assert len(path.read_text().splitlines()) > 6


@needs_nvcc
def test_a_trace_is_recorded_from_the_streams_events(tmp_path):
    run_ranks(1, _records_a_trace, tmp_path / "layers.csv")
