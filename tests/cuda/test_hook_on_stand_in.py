"""The hook over the GPU path, on one rank whose model is on the CPU."""

import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline._comm import launch_order
from bucketline._hook.ddp.module import DdpModule
from cuda_build import needs_nvcc
from hook.harness import Mlp, batch, hooked, train
from python_on_stand_in import controls, load_stand_in
from ranks import run_ranks

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def hooked_on_stand_in(**options):
    with mock.patch.object(DdpModule, "is_on_gpu", True):
        return hooked(Mlp(), **options)


def _fails_behind_the_step():
    load_stand_in()
    for name in ("flush", "state_dict", "weights", "forward", "evaluation"):
        ddp = hooked_on_stand_in()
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
    cases = [("1", {}, 2), ("0", {}, 1), ("0", {"lanes": 2}, 2), ("0", {"plan": "asc-wfbp"}, 2)]
    for value, options, lanes in cases:
        os.environ[VARIABLE] = value
        launch_order.is_binding.cache_clear()
        before = controls().stand_in_allocated_bytes(0)
        state = bucketline.state_of(hooked_on_stand_in(**options))
        assert controls().stand_in_allocated_bytes(0) - before == 128 << 20
        assert state._hook.tuner.lanes == lanes


@needs_nvcc
def test_set_up_takes_lane_0_and_auto_takes_a_second_only_if_launches_are_ordered():
    run_ranks(1, _lanes)


@pytest.mark.parametrize(
    ("given", "has_started", "result"),
    [(None, False, "1"), (None, True, None), ("0", False, "0"), ("1", True, "1")],
)
def test_the_launch_order_is_bound_while_nccl_can_still_hear_of_it(given, has_started, result):
    with (
        mock.patch.dict(os.environ, {VARIABLE: given} if given else {}, clear=True),
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        mock.patch.object(launch_order, "_torch_may_have_started_nccl", return_value=has_started),
    ):
        bucketline.HookState()
        assert os.environ.get(VARIABLE) == result
