"""A rank is killed while the others' hosts are ahead of their devices."""

import contextlib

import pytest
import torch.distributed as dist
from on_device import die_once, each_device_or_stand_in, run_on

import bucketline
from bucketline import _streams
from hook.harness import Mlp, batch, hooked, seeded, train
from ordering import await_true, meet


def names_rank_1():
    return pytest.raises(bucketline.PeerError, check=lambda error: error.ranks == (1,))


def _lose_rank_1(device):
    """Takes a step that rank 1 leaves midway. On a GPU nothing has been raised when it ends."""
    ddp = hooked(seeded(Mlp).to(device))
    inputs = batch(0).to(device)
    train(ddp, 3, lambda model, _: model(inputs).sum())
    if _streams.is_gpu(device):
        _streams.current(device).synchronize()
    meet()
    # Only a real device lets the host go on while a stream waits.
    runs_ahead, store = device.type == "cuda", dist.group.WORLD.get_group_store()
    if dist.get_rank() == 1:
        others = dist.get_world_size() - 1
        die_once(device, lambda: not runs_ahead or store.add("queued", 0) == others)
    on_stand_in = contextlib.suppress(bucketline.PeerError)
    on_gpu = contextlib.nullcontext() if runs_ahead else on_stand_in
    with on_gpu if _streams.is_gpu(device) else names_rank_1():
        train(ddp, 1, lambda model, _: model(inputs).sum())
    store.add("queued", 1)
    return ddp, inputs


def _saving_raises(device):
    ddp, _ = _lose_rank_1(device)
    state = bucketline.state_of(ddp)
    if not _streams.is_gpu(device):
        state.close()
        return
    for save in (ddp.module.state_dict, ddp.state_dict, state.flush, state.state_dict):
        with names_rank_1():
            save()
    state.close()
    with names_rank_1():
        state.state_dict()


def _forward_raises(device):
    ddp, inputs = _lose_rank_1(device)
    await_true(bucketline.state_of(ddp)._hook.context._dispatcher.failure)
    with names_rank_1():
        ddp(inputs)


@each_device_or_stand_in
@pytest.mark.parametrize("body", [_saving_raises, _forward_raises])
def test_a_killed_rank_is_named(kind, body):
    run_on(kind, 3, body, victims=[1])
