"""Process groups that torch's own functions did not make, or that have no working store."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from ranks import run_ranks


def _gloo(name):
    store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    return dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size())


def _by_hand(kind):
    stores = {
        "working": [dist.PrefixStore("own", dist.group.WORLD.get_group_store())],
        "placeholder": [dist.PrefixStore("mpi", dist.Store())],  # as init_process_group("mpi") does
        "none": [],
    }
    group = dist.ProcessGroup(*stores[kind], dist.get_rank(), dist.get_world_size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, _gloo(kind))
    return group


def _check_communicator(group):
    for transport in ("auto", "tcp"):
        with bucketline.Communicator(group, transport=transport) as comm:
            tensor = torch.ones(3)
            comm.all_reduce(tensor)
            assert tensor.tolist() == [comm.world_size] * 3
            # A GPU's lanes meet after set-up.
            texts = ["text" * rank for rank in range(comm.world_size)]
            assert comm._context.gpu.exchange(texts[comm.rank]) == texts
            comm.barrier()


def _communicate_and_train(kind):
    group = _by_hand(kind)
    _check_communicator(group)
    for given in ({}, {"process_group": group}, {"process_group": dist.group.WORLD}):
        ddp = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        state = bucketline.attach(ddp, **given)
        for _ in range(3):
            ddp.zero_grad()
            ddp(torch.tensor([2.0 * group.rank()])).sum().backward()
            assert ddp.module.weight.grad.item() == pytest.approx(group.size() - 1)
        state.close()


@pytest.mark.parametrize(
    ("kind", "ranks"), [("working", 3), ("placeholder", 3), ("none", 2), ("placeholder", 1)]
)
def test_a_group_made_by_hand(kind, ranks):
    run_ranks(ranks, _communicate_and_train, kind)


def _bare_backend():
    _check_communicator(_gloo("bare"))


def test_a_bare_gloo_backend_serves_a_communicator():
    run_ranks(2, _bare_backend)


def _mistakes():
    alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
    with pytest.raises(ValueError, match="has size 1, but DDP's has 2"):
        bucketline.attach(DistributedDataParallel(torch.nn.Linear(1, 1)), process_group=alone)
    with pytest.raises(ValueError, match="neither a store nor a backend"):
        bucketline.Communicator(dist.ProcessGroup(dist.get_rank(), 2))
    group = _by_hand("none")
    with pytest.raises(bucketline.MismatchError, match="lanes"):
        bucketline.Communicator(group, lanes=1 + group.rank())
    with pytest.MonkeyPatch.context() as patch:
        if group.rank() == 1:
            patch.setenv("BUCKETLINE_SOCKET_IFNAME", "nowhere0")
        with pytest.raises(bucketline.Error, match="nowhere0 names no interface") as caught:
            bucketline.Communicator(group)
        assert group.rank() == 1 or caught.value.ranks == (1,)
    _check_communicator(group)


def test_groups_that_cannot_serve_are_refused_and_failures_reach_all_without_a_store():
    run_ranks(2, _mistakes)
