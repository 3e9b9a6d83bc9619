"""The other files' test bodies over the peer transport, in both kinds of slot."""

import functools
from pathlib import Path

import pytest
import test_device_collectives as collectives
import test_device_failures as failures
import test_device_overlap as overlap
import test_device_training as training
import torch
from on_device import by_peers, gpu_only, run_on

import bucketline
from hook.harness import Mlp, hooked, seeded, train


def leaves_no_memory_shared(_device):
    assert "memfd:bucketline" not in Path("/proc/self/maps").read_text()


def _races_nccl(device):
    ddp = hooked(seeded(Mlp).to(device))
    train(ddp, training.STEPS, functools.partial(training._loss, device))
    state = bucketline.state_of(ddp)
    assert {"ring", "nccl"} <= set(state._hook.tuner.profile.network.curves)
    state.close()


@gpu_only
@pytest.mark.parametrize("world_size", sorted({2, 3, 4, max(torch.cuda.device_count(), 2)}))
def test_collectives_and_a_mismatch(kind, world_size):
    bodies = [collectives._results, collectives._mismatch]
    if world_size == 2:
        bodies.append(collectives._beyond_the_fusion_buffer)
    run_on(kind, world_size, *by_peers(*bodies), leaves_no_memory_shared)


@gpu_only
def test_with_nccl_between_hosts(kind):
    run_on(kind, 4, *by_peers(functools.partial(collectives._on_hosts, (0, 0, 2, 2))))


@gpu_only
def test_trains_like_stock_ddp(kind):
    bodies = (training._plain, training._with_sync_batch_norm, training._compressed_and_stale)
    run_on(kind, 2, *by_peers(*bodies, overlap._plain, _races_nccl))


@gpu_only
@pytest.mark.parametrize("slots", ["device slots", "host slots"])
def test_a_killed_rank_is_named(kind, slots):
    bodies = by_peers(failures._saving_raises, slots=[slots])
    run_on(kind, 3, *bodies, leaves_no_memory_shared, victims=[1])
