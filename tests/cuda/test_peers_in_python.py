"""The peer transport under Communicator, the hook and the commands, on the stand-in."""

import contextlib
import io
import logging.handlers
import os
import signal
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline._cli import info
from bucketline._microbenchmark import gpu_paths
from bucketline._microbenchmark.sweep import Sweep, measure
from cuda_build import needs_nvcc
from hook.harness import Mlp, batch, like_stock, train
from ordering import meet
from python_on_stand_in import controls, group_of, keep_stream_order, run_on_stand_in, share_a_gpu
from ranks import run_ranks

pytestmark = needs_nvcc

CPU = torch.device("cpu")


def _says_why_it_falls_back():
    logging.getLogger("bucketline").addHandler(log := logging.handlers.BufferingHandler(9))
    with bucketline.Communicator(timeout=30) as comm:
        for lane in range(2):
            comm.all_reduce(tensor := torch.full((5000,), comm.rank + 1.0), lane=lane)
            assert tensor.eq(3).all()
        assert comm._context.gpu.orders_launches
    (warning,) = (record.getMessage() for record in log.buffer)
    assert warning.startswith("the GPUs fall back to host slots. Device slots failed: on rank 0")
    assert controls().stand_in_communicators(0) == 0


def _trains_like_stock_ddp():
    like_stock(Mlp, lambda model: train(model, 12))


def _bench_compares_with_gloo():
    sweep = Sweep(
        "all_reduce", [4000], ["float32"], ["sum"], None, 1, 0, True, "auto", None, 1, "auto",
        device="cuda", compare=True,
    )  # fmt: skip
    with mock.patch.multiple(
        dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
    ) as calls:
        (row,) = measure(sweep, dist.group.WORLD, lambda *_: None)
    assert calls["init_process_group"].call_args.args == ("gloo",)
    assert (row["gpu_path"], row["torch_backend"], row["wrong"]) == ("host slots", "gloo", 0)


def _info_shows_the_paths():
    assert gpu_paths.survey(dist.group.WORLD) == {}
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        facts = gpu_paths.survey(dist.group.WORLD)
    assert facts["gpu_paths"] == [
        {"from": rank, "to": [1 - rank], "auto": "host slots", "peer": "host slots"}
        for rank in range(2)
    ]
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        info._show(facts, as_json=False)
    assert "peer access is not supported" in shown.getvalue()
    assert shown.getvalue().endswith("0  host slots  host slots\n")


def _without_nccl():
    controls().stand_in_set_versions(0, 99000)
    with bucketline.Communicator(timeout=30) as comm:
        comm.all_reduce(tensor := torch.ones(4))
        assert tensor.eq(2).all()
        with pytest.raises(ValueError, match="'nccl' cannot run"):
            comm.all_reduce(tensor, algorithm="nccl")
    with pytest.raises(bucketline.Error, match="NCCL"):
        bucketline.Communicator(gpu_transport="nccl").all_reduce(tensor)


def _all_must_choose_one_known_transport():
    with pytest.raises(ValueError, match=r"gpu_transport.*'peer'"):
        bucketline.Communicator(gpu_transport="nvlink")
    with pytest.raises(bucketline.MismatchError, match="gpu_transport"):
        bucketline.Communicator(gpu_transport=("auto", "peer")[dist.get_rank()])


def test_ranks_that_share_a_gpu():
    bodies = [_says_why_it_falls_back, _trains_like_stock_ddp, _bench_compares_with_gloo]
    bodies += [_info_shows_the_paths, _all_must_choose_one_known_transport, _without_nccl]
    run_ranks(2, share_a_gpu, *bodies)


def _loses_rank_1():
    descriptors = psutil.Process().num_fds()
    comm = bucketline.Communicator(timeout=30)
    comm.all_reduce(tensor := torch.ones(5000))
    comm.barrier()
    meet()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    # The call returns once the abort has ended the stream's waits.
    with pytest.raises(bucketline.PeerError, check=lambda error: error.ranks == (1,)):
        comm.all_reduce(tensor)
        comm.barrier()
    comm.close()
    del comm
    assert "memfd:bucketline" not in Path("/proc/self/maps").read_text()
    assert psutil.Process().num_fds() <= descriptors


def test_a_killed_rank_is_named_and_nothing_leaks():
    run_ranks(3, share_a_gpu, _loses_rank_1, victims=[1])


def _races(comm):
    keep_stream_order()
    ddp = bucketline.wrap(Mlp(), process_group=group_of(comm), gpu_transport="peer", timeout=60)
    hook = bucketline.state_of(ddp)._hook
    assert (hook.context.gpu.path, hook.context.gpu.nccl_serves) == ("device slots", True)
    assert controls().stand_in_communicators(comm.rank) == 1, "NCCL must take its memory by now"
    for _ in range(8):
        ddp(batch(0, comm.rank)).sum().backward()
    hook.close()
    return {name: curve.sizes for name, curve in hook.tuner.profile.network.curves.items()}


def test_the_probe_races_the_schedules_against_nccl():
    for curves in run_on_stand_in(2, _races, gpu_transport="peer"):
        assert {"ring", "direct", "nccl"} <= set(curves)
        assert set(curves.values()) == {(1 << 10, 1 << 11, 1 << 14, 1 << 17, 1 << 20)}
