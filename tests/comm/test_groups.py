"""Process groups that torch's own functions did not make, or that have no working store."""

import gc
from pathlib import Path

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
            names = list(map(str, range(comm.world_size)))
            assert comm._context.gpu.exchange(str(comm.rank)) == names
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


def _listening_ports():
    own = {path.readlink().name for path in Path("/proc/self/fd").iterdir() if path.exists()}
    tables = (Path("/proc/self/net", name) for name in ("tcp", "tcp6"))
    lines = (line for table in tables if table.exists() for line in table.read_text().splitlines())
    rows = map(str.split, lines)
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def _own_store():
    group = _by_hand("none")
    before = _listening_ports()
    assert before  # Gloo's
    gc.disable()
    with bucketline.Communicator(group) as comm:
        assert _listening_ports() == before
        texts = ["", "a longer text"]
        assert comm._context.gpu.exchange(texts[comm.rank]) == texts
    with pytest.raises(bucketline.MismatchError) as kept:
        bucketline.Communicator(group, lanes=1 + group.rank())
    assert _listening_ports() == before, kept


def test_a_store_of_our_own_closes_when_set_up_ends_or_fails():
    run_ranks(2, _own_store)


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUCKETLINE_SOCKET_IFNAME", "nowhere0")
        with pytest.raises(bucketline.Error, match=r"rank 0 cannot open one: .*nowhere0"):
            bucketline.Communicator(_by_hand("none"))


def test_groups_that_cannot_serve_are_refused():
    run_ranks(2, _mistakes)
