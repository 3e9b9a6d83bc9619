"""Every collective gives the right result with every algorithm, size, dtype and op."""

import itertools

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator
from bucketline._options import BITWISE_OPS
from comm.reference import (
    ALGORITHMS,
    COMPLEX,
    FLOATS,
    INTEGERS,
    assert_same_bits_everywhere,
    noise,
    reduced,
    whole_numbers,
)
from pretended_hosts import pretend_hosts
from ranks import run_ranks

# Empty, fewer than the ranks, inline, ragged, and several tiles.
COUNTS = (0, 1, 2, 13, 1000, 70_001, 700_003)


def _check_all_collectives(comm, algorithm, count, dtype=torch.float32, op="sum"):
    rank, size = comm.rank, comm.world_size
    case = f"{algorithm} {count} {dtype} {op}"
    own, total = whole_numbers(rank, count, dtype, op), reduced(size, count, dtype, op)
    tensor = own.clone()
    assert comm.all_reduce(tensor, op=op, algorithm=algorithm) is None
    assert torch.equal(tensor, total), case

    for root in {0, count % size}:
        tensor = own.clone()
        comm.reduce(tensor, root=root, op=op, algorithm=algorithm)
        assert torch.equal(tensor, total if rank == root else own), case
        tensor = own.clone()
        comm.broadcast(tensor, root=root, algorithm=algorithm)
        assert torch.equal(tensor, whole_numbers(root, count, dtype, op)), case

    share = count // size
    whole, output = own[: share * size].clone(), torch.empty(share, dtype=dtype)
    comm.reduce_scatter(output, whole, op=op, algorithm=algorithm)
    assert torch.equal(output, total[rank * share : (rank + 1) * share]), case
    assert torch.equal(whole, own[: share * size]), case
    comm.all_gather(whole, output, algorithm=algorithm)
    assert torch.equal(whole, total[: share * size]), case
    comm.barrier(algorithm=algorithm)


def _all_sizes(transport):
    with Communicator(transport=transport) as comm:
        assert (comm.rank, comm.world_size) == (dist.get_rank(), dist.get_world_size())
        for count, algorithm in itertools.product(COUNTS, ALGORITHMS):
            _check_all_collectives(comm, algorithm, count)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_all_sizes(world_size, transport):
    run_ranks(world_size, _all_sizes, transport)


def _all_dtypes():
    cases = [
        *itertools.product(FLOATS, ["sum", "avg", "min", "max", "prod"]),
        *itertools.product((*INTEGERS, torch.bool), ["sum", "min", "max", "prod", *BITWISE_OPS]),
        *itertools.product(COMPLEX, ["sum", "avg"]),
    ]
    with Communicator() as comm:
        for (dtype, op), algorithm in itertools.product(cases, ALGORITHMS):
            _check_all_collectives(comm, algorithm, 1237, dtype, op)
        for dtype in (torch.bool, torch.int16):
            flags = (torch.arange(9) % 3 == comm.rank).to(dtype)
            comm.broadcast(flags, root=2)
            assert flags.tolist() == [0, 0, 1] * 3


def test_all_dtypes_and_ops():
    run_ranks(3, _all_dtypes)


def _mixed_transports():
    pretend_hosts((0, 1, 0, 1, 0))
    with Communicator() as comm:
        assert comm._context.hosts == (0, 1, 0, 1, 0)
        for algorithm, count in itertools.product(ALGORITHMS, (3, 400_001)):
            _check_all_collectives(comm, algorithm, count)


def test_shared_memory_and_tcp_in_one_job():
    run_ranks(5, _mixed_transports)


def _rounding():
    with Communicator() as comm:
        rank, size = comm.rank, comm.world_size
        for algorithm, dtype, count in itertools.product(ALGORITHMS, FLOATS, (5, 50_001)):
            tensor = noise(rank, count, dtype)
            comm.all_reduce(tensor, op="avg", algorithm=algorithm)
            assert_same_bits_everywhere(comm, tensor)
            exact = sum(noise(other, count, dtype).double() for other in range(size)) / size
            assert (tensor - exact).abs().max() <= 4 * torch.finfo(dtype).eps

        for algorithm in ALGORITHMS:
            # The largest float16, and the smallest.
            extremes = torch.tensor([65504, -65504, 2**-24], dtype=torch.float16).repeat(999)
            tensor = extremes.clone()
            comm.all_reduce(tensor, op="avg", algorithm=algorithm)
            assert torch.allclose(tensor.float(), extremes.float(), rtol=1e-3, atol=0), algorithm

            for op in ("min", "max"):
                tensor = torch.tensor([torch.nan if rank == 3 else rank, (-1) ** rank * 0.0])
                comm.all_reduce(tensor, op=op, algorithm=algorithm)
                assert tensor[0].isnan()
                assert_same_bits_everywhere(comm, tensor)

        # Added one by one in 16 bits, each 1 would be lost.
        for dtype, large in [(torch.float16, 2048), (torch.bfloat16, 256)]:
            tensor = torch.full((100_000,), large if rank == 0 else 1, dtype=dtype)
            comm.all_reduce(tensor, algorithm="direct")
            assert (tensor == large + 4).all()

        # What makes `direct` deterministic: an element's sum does not depend on its company.
        whole, alone = noise(rank, 300_000), noise(rank, 300_000)[123_456:123_459]
        comm.all_reduce(whole, algorithm="direct")
        comm.all_reduce(alone, algorithm="direct")
        assert torch.equal(alone, whole[123_456:123_459])

        tiny = torch.full((4,), 1e-40)
        torch.set_flush_denormal(rank == 0)
        comm.all_reduce(tiny)
        torch.set_flush_denormal(False)
        assert (tiny > 4e-40).all()


def test_rounding():
    run_ranks(5, _rounding)


def _subgroups():
    rank = dist.get_rank()
    evens, odds = dist.new_group([0, 2]), dist.new_group([1, 3])
    with pytest.raises(ValueError, match="not a member"):
        Communicator(evens if rank % 2 else odds)
    with Communicator(odds if rank % 2 else evens) as half, Communicator() as everyone:
        assert (half.rank, half.world_size) == (rank // 2, 2)
        tensor = torch.tensor([rank])
        half.broadcast(tensor, root=1)
        assert tensor.item() == 2 + rank % 2
        everyone.all_reduce(tensor, op=dist.ReduceOp.PRODUCT)
        assert tensor.item() == 36
        everyone.all_reduce(tensor, op=dist.ReduceOp(dist.ReduceOp.SUM))
        assert tensor.item() == 144


def test_subgroups_and_torch_ops():
    run_ranks(4, _subgroups)


def _over_two_gibibytes():
    with Communicator() as comm:
        count = 2**31 + 4099
        probes = torch.tensor([0, 2**30, 2**31 - 1, 2**31, count - 1])
        tensor = torch.full((count,), comm.rank + 1, dtype=torch.uint8)
        tensor[probes] = torch.arange(5, dtype=torch.uint8) * 10
        comm.all_reduce(tensor)
        assert tensor[probes].tolist() == [0, 20, 40, 60, 80]
        tensor[probes] = 3
        assert tensor.min() == tensor.max() == 3


def test_over_two_gibibytes():
    run_ranks(2, _over_two_gibibytes)
