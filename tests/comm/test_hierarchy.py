"""Hosts with several ranks: results, and compression between the hosts alone."""

import itertools
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator
from comm.reference import FLOATS, assert_same_bits_everywhere, noise
from comm.test_compression import CODECS, _rounding_bound, check_errors_outlast_zeros, check_spikes
from comm.test_results import _check_all_collectives
from pretended_hosts import pretend_hosts
from ranks import run_ranks


def _results(comm):
    # The largest has enough tiles for all three stages to be at work at once.
    for count in (0, 1, 1000, 70_001, 2_400_007):
        _check_all_collectives(comm, "hierarchical", count)
    for dtype, op in [(torch.float16, "avg"), (torch.float64, "avg"), (torch.int32, "min")]:
        for count in (7, 50_001):
            _check_all_collectives(comm, "hierarchical", count, dtype, op)
    # It keeps partial sums of other chunks, and of more, than the calls before.
    _check_all_collectives(comm, "halving-doubling", 700_003)


def _order_of_summation(comm):
    hosts = comm._context.hosts
    wanted = sum(
        sum(noise(rank, 300_000) for rank in range(comm.world_size) if hosts[rank] == host)
        for host in sorted(set(hosts))
    )
    for part in (slice(None), slice(123_456, 123_459)):
        tensor = noise(comm.rank, 300_000)[part]
        comm.all_reduce(tensor, algorithm="hierarchical")
        assert torch.equal(tensor, wanted[part])


def _two_roundings(comm):
    hosts, size = comm._context.hosts, comm.world_size
    for codec, dtype, op in itertools.product(CODECS, FLOATS, ["sum", "avg"]):
        inputs = [noise(rank, 90_001, dtype) for rank in range(size)]
        strided = torch.stack([inputs[comm.rank]] * 2, dim=1)[:, 0]
        tiny = torch.full((3,), 2.0**-10, dtype=dtype)
        comm.all_reduce([strided, tiny], op=op, compression=codec)
        assert_same_bits_everywhere(comm, strided)
        divisor = size if op == "avg" else 1
        torch.testing.assert_close(tiny, torch.full_like(tiny, 2.0**-10 * size / divisor))

        sums = [
            sum(inputs[rank].double() for rank in range(size) if hosts[rank] == host) / divisor
            for host in set(hosts)
        ]
        first = sum(_rounding_bound(codec, each) for each in sums)
        second = _rounding_bound(codec, sum(sums).abs() + first)
        precision = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
        stored = 4 * precision * (sum(each.double().abs() for each in inputs) / divisor + 1)
        assert ((strided - sum(sums)).abs() <= 1.01 * (first + second) + stored).all(), codec


def _exact_within_a_host(comm):
    """Two neighbours' large values cancel, which they would not if each were rounded."""
    first, second = [rank for rank, host in enumerate(comm._context.hosts) if host == 0][:2]
    large = (1000 * noise(0, 5000)).round()
    own = {first: large, second: 1 - large}.get(comm.rank, torch.zeros(5000))
    for codec in CODECS:
        comm.all_reduce(tensor := own.clone(), compression=codec)
        torch.testing.assert_close(tensor, torch.ones(5000))
        comm.all_reduce(tensor := own.clone(), compression=codec, algorithm="direct")
        assert (tensor - 1).abs().max() > 0.5


def _averaged(comm, tensor, residual, codec, algorithm="auto"):
    options = {"op": "avg", "compression": codec, "algorithm": algorithm}
    comm._context.run("all_reduce", tensor, residuals=residual, **options)
    return tensor


def _range_and_overflow(comm):
    for codec, dtype in [("fp16", torch.float32), ("int8", torch.float16), ("int4", torch.float16)]:
        tensor = _averaged(comm, torch.full((3000,), 49152, dtype=dtype), None, codec)
        torch.testing.assert_close(tensor, torch.full_like(tensor, 49152))
    for codec, rank in itertools.product(CODECS, range(comm.world_size)):
        tensor, residual = torch.ones(3000), torch.zeros(3000)
        if comm.rank == rank:
            tensor[[0, 1500, 2999]] = torch.tensor([torch.inf, torch.nan, -torch.inf])
        _averaged(comm, tensor, residual, codec)
        assert not tensor[[0, 1500, 2999]].isfinite().any()
        assert tensor[256:1280].isfinite().all() and residual.isfinite().all()


def _error_feedback(comm):
    """It starts from the flat algorithm's residuals, and its cuts move, as under a new plan."""
    for codec in CODECS:
        delivered, residual = torch.zeros(5000).double(), torch.zeros(5000)
        for step in range(12):
            tensor, cut = noise(comm.rank, 5000), 1024 * (step // 4)
            for part in (slice(cut), slice(cut, None)):
                _averaged(comm, tensor[part], residual[part], codec, "auto" if step else "direct")
            delivered += tensor
        owed, exact = residual.double(), noise(comm.rank, 5000).double() * 12
        holders = (residual != 0).int()
        comm.all_reduce([owed, exact], op="avg")
        comm.all_reduce(holders)
        assert owed.abs().max() > 1e-4
        assert (delivered + owed - exact).abs().max() < 1e-5
        # With int4, half of an earlier holder's errors stays in every call.
        assert codec == "int4" or holders.max() == len(set(comm._context.hosts))


def _everything(hosts, transport):
    pretend_hosts(hosts)
    with Communicator(transport=transport, timeout=60) as comm:
        assert comm._context.hosts == hosts
        _results(comm)
        _order_of_summation(comm)
        _two_roundings(comm)
        _exact_within_a_host(comm)
        _range_and_overflow(comm)
        _error_feedback(comm)
        check_errors_outlast_zeros(comm)
        check_spikes(comm)


@pytest.mark.parametrize(
    ("hosts", "transport"),
    [((0, 0, 2, 2), "auto"), ((0, 1, 0, 0), "tcp"), ((0, 1, 2, 1, 0, 0), "auto")],
)
def test_results_and_compression(hosts, transport):
    run_ranks(len(hosts), _everything, hosts, transport)


def _without_levels(hosts):
    pretend_hosts(hosts)
    with Communicator() as comm:
        for codec in (None, "int8"):
            flat, hierarchical = noise(comm.rank, 50_001), noise(comm.rank, 50_001)
            comm.all_reduce(flat, algorithm="direct", compression=codec)
            comm.all_reduce(hierarchical, algorithm="hierarchical", compression=codec)
            assert torch.equal(flat, hierarchical)


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 1, 2)])
def test_one_host_and_one_rank_a_host_get_the_bits_of_direct(hosts):
    run_ranks(3, _without_levels, hosts)


def _engine_memory(hosts):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    pretend_hosts(hosts)
    tensor = torch.ones(6 << 20)
    share = tensor.chunk(len(hosts))[dist.get_rank()]
    Communicator().close()
    before = resident()
    with Communicator() as comm:
        for lane in (0, 1):
            for algorithm in ("direct", "halving-doubling", "hierarchical"):
                comm.reduce_scatter(share, tensor, op="max", algorithm=algorithm, lane=lane)
            comm.all_reduce(tensor, op="avg", compression="int8", lane=lane)
        assert resident() - before <= 32 << 20


@pytest.mark.parametrize("hosts", [(0, 0, 0, 0, 4, 4, 4, 4), (0, 0, 2, 3, 4, 5, 6, 7)])
def test_the_engine_holds_at_most_32_mib_at_8_ranks(hosts):
    run_ranks(8, _engine_memory, hosts)
