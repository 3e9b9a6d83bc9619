"""CUDA tensors over our own channels, between pretended hosts."""

import functools

import pytest
import torch
import torch.distributed as dist
from on_device import assert_host_runs_ahead, delay, die_once, gpu_or_stand_in, run_on
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline import Communicator, _streams
from comm.reference import noise
from hook.deferring import deferring
from hook.harness import Mlp, assert_close, assert_identical, batch, hooked, seeded, train
from pretended_hosts import pretend_hosts
from ranks import run_ranks

# Five pieces, which is more than there are slots.
LARGE = 4_500_000


def _on_hosts(kind, hosts, *bodies, **options):
    run_on(kind, len(hosts), functools.partial(_pretend, hosts), *bodies, **options)


def _pretend(hosts, _device):
    pretend_hosts(hosts)


def _late(values, device):
    """A copy that the device has yet to write, so that a call which does not wait sees zeros."""
    uploaded = values.to(device)
    late = torch.zeros_like(uploaded)
    delay(device)
    return late.copy_(uploaded)


def _loss(device, model, number):
    return model(batch(number).to(device)).square().mean()


def _sums_and_packs(device):
    with Communicator(gpu_network="tcp", lossless=True, timeout=60) as comm:
        # float64 stays on the host even on the stand-in. These sums are exact in float32.
        sparse = torch.zeros(LARGE)
        sparse[::100_000] = comm.rank + 1
        comm.all_reduce(expected := sparse.double())
        before = comm._context.wire_bytes()[0]
        work = comm.all_reduce(tensor := _late(sparse, device), lane=1, async_op=True)
        assert torch.equal(work.get_future().wait()[0].cpu(), expected.float())
        work.wait(timeout=60)
        assert work.is_completed() and torch.equal(tensor.cpu(), expected.float())
        assert 0 < comm._context.wire_bytes()[0] - before < sparse.nbytes / 10
        with pytest.raises(ValueError, match="'nccl' cannot run: gpu_network is 'tcp'"):
            comm.all_reduce(tensor, algorithm="nccl")
        if device.type == "cuda":
            assert_host_runs_ahead(device, lambda: comm.all_reduce(tensor))


def _calls_that_nccl_is_not_asked_for(device):
    with Communicator(timeout=60) as comm:
        rank, size = comm.rank, comm.world_size
        own, whole = noise(rank, 7).to(device), torch.zeros(7 * size, device=device)
        # Only the root has a result, but no rank's future may end before its input was read.
        comm.gather(
            whole if rank == 1 else None, copy := own.clone(), root=1, async_op=True
        ).get_future().wait()
        copy.zero_()
        comm.scatter(returned := torch.empty_like(own), whole, root=1)
        assert torch.equal(returned, own)

        # Only one pair has several pieces, so the ranks disagree on how many there are.
        def count(sender, receiver):
            return LARGE // 4 if (sender, receiver) == (0, 1) else sender + receiver

        sent = [noise(9 * rank + to, count(rank, to)) for to in range(size)]
        wanted = [noise(9 * by + rank, count(by, rank)) for by in range(size)]
        received = torch.empty(sum(map(len, wanted)), device=device)
        sizes = {"input_sizes": [*map(len, sent)], "output_sizes": [*map(len, wanted)]}
        comm.all_to_all(received, torch.cat(sent).to(device), **sizes)
        assert torch.equal(received.cpu(), torch.cat(wanted))

        comm.all_reduce(flags := (torch.arange(size + 1) == rank).to(device), op="max")
        assert flags.tolist() == [True] * size + [False]

        # Every rank sends first, which NCCL allows only within a group.
        outgoing = _late(noise(rank, LARGE), device).view(2, -1).T
        incoming = torch.zeros(LARGE // 2, 4, device=device)[:, ::2]
        works = [
            comm.send(outgoing, (rank + 1) % size, async_op=True),
            comm.recv(incoming, (rank - 1) % size, async_op=True),
        ]
        for work in works:
            work.wait()
        assert torch.equal(incoming.cpu(), noise((rank - 1) % size, LARGE).view(2, -1).T)


def _a_wait_can_time_out(device):
    with Communicator(gpu_network="tcp", timeout=60) as comm:
        comm.all_reduce(tensor := torch.ones(3, device=device))
        comm.barrier()
        if comm.rank == 0:
            work = comm.all_reduce(tensor, async_op=True)
            with pytest.raises(bucketline.CollectiveTimeout, match="did not end within"):
                work.wait(timeout=0.05)
        dist.all_reduce(torch.zeros(1))
        work.wait() if comm.rank == 0 else comm.all_reduce(tensor)
        assert tensor.eq(comm.world_size**2).all()


def _bad_options(_device):
    with pytest.raises(ValueError, match=r"gpu_network.*'tcp'"):
        Communicator(gpu_network="ethernet")
    with pytest.raises(bucketline.MismatchError, match="gpu_network"):
        Communicator(gpu_network="tcp" if dist.get_rank() else "auto")


@gpu_or_stand_in
@pytest.mark.parametrize("hosts", [(0, 1), (0, 0, 2)])
def test_communicator(kind, hosts):
    bodies = (_sums_and_packs, _calls_that_nccl_is_not_asked_for, _a_wait_can_time_out)
    _on_hosts(kind, hosts, *bodies, _bad_options)


def _gradients_given_by_rank(device, **options):
    """Its gradients are the same on either device, so the results can be compared bit for bit."""
    make = deferring if options.pop("defers", False) else hooked
    ddp = make(_Given().to(device), deterministic=True, lossless=True, **options)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1, foreach=False)
    for step in range(14):
        optimizer.zero_grad()
        ddp(step).backward()
        optimizer.step()
    weights = [each.detach().cpu() for each in ddp.parameters()]
    assert bucketline.state_of(ddp).report().wire_bytes_per_step or dist.get_rank() > 0
    bucketline.state_of(ddp).close()
    return weights


class _Given(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(size) for size in (3, 700, 20_000))

    def forward(self, step):
        seed = 100 * step + dist.get_rank()
        return sum(each @ noise(seed, len(each)).to(each.device) for each in self.weights)


def _train_in_each_way(device, **options):
    ways = [
        {},
        {"compression": "int8"},
        {"compression": "int4"},
        {"compression": "fp16", "staleness": 1, "warmup_steps": 2},
        {"plan": "asc-wfbp", "lanes": 2},
        {"defers": True},
    ]
    return [_gradients_given_by_rank(device, **way, **options) for way in ways]


def _on_cpus(hosts):
    pretend_hosts(hosts)
    return _train_in_each_way(torch.device("cpu"))


def _has_the_bits(expected, device):
    assert_identical(_train_in_each_way(device, gpu_network="tcp"), expected)


@gpu_or_stand_in
@pytest.mark.parametrize("hosts", [(0, 1), (0, 0, 2)])
def test_the_hook_trains_to_the_same_bits_as_on_cpus(kind, hosts):
    expected = run_ranks(len(hosts), _on_cpus, hosts)[0]
    _on_hosts(kind, hosts, functools.partial(_has_the_bits, expected))


def _as_a_backend(device):
    gloo, ours = dist.new_group(backend="gloo"), dist.new_group(backend="bucketline")
    run = functools.partial(train, loss=functools.partial(_loss, device))
    expected = run(DistributedDataParallel(seeded(Mlp).to(device), process_group=gloo))
    assert_close(run(DistributedDataParallel(seeded(Mlp).to(device), process_group=ours)), expected)

    sharded = seeded(Mlp).to(device)
    mesh = DeviceMesh.from_group(ours, device.type)
    for module in (sharded.first, sharded.middle, sharded):
        fully_shard(module, mesh=mesh)
    assert_close([each.full_tensor() for each in run(sharded)[-1]], expected[-1])

    rank = ours.rank()
    own, other = torch.full((5,), rank + 1.0, device=device), torch.zeros(5, device=device)
    (side := _streams.new(device)).wait_stream(_streams.current(device))
    with _streams.using(side):
        both = [(dist.isend, own), (dist.irecv, other)]
        for work in dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank, ours) for each in both]):
            work.wait()
    assert other.eq(2 - rank).all()
    future = dist.all_reduce(own, group=ours, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().eq(6).all()
    dist.all_reduce(own, group=ours, async_op=True)
    dist.destroy_process_group(ours)
    assert own.eq(6).all()


@gpu_or_stand_in
def test_the_backend_takes_cuda_tensors(kind):
    _on_hosts(kind, (0, 1), _as_a_backend)


def _loses_rank_1(device):
    comm = Communicator(gpu_network="tcp", timeout=60)
    comm.all_reduce(tensor := torch.ones(LARGE, device=device))
    comm.barrier()
    store = dist.group.WORLD.get_group_store()
    if comm.rank == 1:
        die_once(device, lambda: store.add("queued", 0) == 2)
    works = [comm.all_reduce(tensor, async_op=True) for _ in range(2)]
    store.add("queued", 1)
    with pytest.raises(bucketline.PeerError, check=lambda error: error.ranks == (1,)):
        for work in works:
            work.wait()
        comm.barrier()
    _streams.current(device).synchronize()
    comm.close()


@gpu_or_stand_in
def test_a_killed_rank_is_named_and_no_stream_waits(kind):
    _on_hosts(kind, (0, 1, 0), _loses_rank_1, victims=[1])
