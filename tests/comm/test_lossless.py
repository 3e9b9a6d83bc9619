"""The lossless codec between hosts: fewer bytes on the wire, and the same bits in every result."""

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator, MismatchError
from pretended_hosts import pretend_hosts
from ranks import run_ranks

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
COUNT = 100_003


def gradients(count=COUNT, dtype=torch.float32):
    """As under autocast."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(count, generator=generator).bfloat16().to(dtype)


def with_odd_values(tensor):
    tensor[len(tensor) // 3 : len(tensor) // 2] = 0
    if tensor.is_floating_point():
        odd = torch.tensor([-0.0, torch.inf, -torch.inf, torch.finfo(tensor.dtype).tiny / 4])
        tensor[1000:1004] = odd.roll(dist.get_rank())
        tensor.view(torch.uint8)[8000 + 8 * dist.get_rank() :][:8] = 0xFF  # a NaN with a payload
    return tensor


def results_of(comm, dtype):
    """Of every kind of call."""
    size, rank = comm.world_size, comm.rank

    def own(count=COUNT):
        return with_odd_values(gradients(count, dtype))

    def empty(count):
        return torch.zeros(count, dtype=dtype)

    op = "avg" if dtype in FLOATS else "sum"
    for algorithm in ("auto", "ring", "direct", "hierarchical", "tree", "halving-doubling"):
        comm.all_reduce(tensor := own(), op=op, algorithm=algorithm)
        yield tensor
    # Cut at odd places, and with gaps.
    first, second, third = own().tensor_split([7, 40_001])
    comm.all_reduce(pieces := [first, second[::2], third], op=op)
    yield torch.cat(pieces)
    comm.broadcast(tensor := own(), root=1)
    yield tensor
    comm.reduce(tensor := own(), op=op)
    yield tensor
    comm.reduce_scatter(tensor := empty(COUNT), own(size * COUNT), op=op)
    yield tensor
    comm.all_gather(tensor := empty(size * COUNT), own())
    yield tensor
    comm.all_to_all(tensor := empty(size * COUNT), own(size * COUNT))
    yield tensor
    receiving = comm.recv(tensor := empty(COUNT), (rank - 1) % size, async_op=True)
    comm.send(own(), (rank + 1) % size)
    receiving.wait()
    yield tensor
    for codec in ("int4", "int8", "fp16", "bf16") if dtype == torch.float32 else ():
        comm.all_reduce(tensor := own(), op="avg", compression=codec)
        yield tensor


def _compare_bits(hosts):
    pretend_hosts(hosts)
    with (
        Communicator(lossless=False) as plain,
        Communicator(lossless=True) as packing,
        Communicator() as usual,
    ):
        for dtype in (*FLOATS, torch.int32):
            everyone = (results_of(comm, dtype) for comm in (plain, packing, usual))
            for call, (expected, *others) in enumerate(zip(*everyone, strict=True)):
                for other in others:
                    is_same = torch.equal(other.view(torch.uint8), expected.view(torch.uint8))
                    assert is_same, f"call {call} on {dtype}"
        return [comm._context.wire_bytes() for comm in (plain, packing)]


@pytest.mark.parametrize("hosts", ["ab", "abc", "aab"])
def test_every_call_gives_the_same_bits_in_fewer_bytes(hosts):
    for (plain, unpacked), (packed, _) in run_ranks(len(hosts), _compare_bits, hosts):
        assert plain == unpacked
        assert packed < 0.6 * plain


def _shares_sent(hosts):
    pretend_hosts(hosts)
    shares = {}

    def measure(name, comm, call, *arguments, **options):
        context = getattr(comm, "_context", comm)
        before = torch.tensor(context.wire_bytes())
        getattr(comm, call)(*arguments, **options)
        sent, unpacked = (torch.tensor(context.wire_bytes()) - before).tolist()
        shares[name] = sent / unpacked

    def mostly_zeros(dtype):
        return torch.cat([100 * gradients(COUNT // 10), torch.zeros(COUNT)]).to(dtype)

    with Communicator(lossless=True) as comm, Communicator() as usual:
        for op in ("sum", "avg"):
            measure(op, comm, "all_reduce", gradients(), op=op, algorithm="ring")
        measure("swapped", comm, "all_reduce", gradients(8 * COUNT))
        noise = torch.randint(256, (4 * COUNT,), dtype=torch.uint8).view(torch.float32)
        measure("noise", comm, "all_gather", torch.empty(len(hosts) * COUNT), noise)
        measure("integers", comm, "all_reduce", mostly_zeros(torch.int8))
        measure("int8", comm, "all_reduce", mostly_zeros(torch.float32), compression="int8")
        measure("int4", comm, "all_reduce", mostly_zeros(torch.float32), compression="int4")
        measure("int4 zeros", usual, "all_reduce", torch.zeros(COUNT), compression="int4")
        before, _ = usual._context.wire_bytes()
        usual.all_reduce(gradients(), compression="int4")
        shares["int4 of float32"] = (usual._context.wire_bytes()[0] - before) / (4 * COUNT)
        measure("bf16", comm, "all_reduce", gradients(), compression="bf16")
        measure("zeros by default", usual, "all_reduce", torch.zeros(COUNT))
        measure("as it is", comm._context, "run", "all_reduce", torch.zeros(COUNT), as_is=True)
    return shares


def test_two_hosts_send_no_sums():
    for shares in run_ranks(2, _shares_sent, "ab"):
        assert shares["swapped"] < 11 / 32 < shares["sum"]
        assert shares["noise"] == shares["as it is"] == 1
        assert max(shares["integers"], shares["int8"], shares["int4"]) < 0.11
        assert shares["int4 zeros"] < 0.01
        assert 4.4 / 32 < shares["int4 of float32"] < 4.6 / 32
        assert shares["bf16"] < 11 / 16
        assert shares["zeros by default"] < 0.01


def test_an_average_over_three_hosts_takes_the_bytes_of_the_sum():
    for shares in run_ranks(3, _shares_sent, "abc"):
        assert shares["avg"] == pytest.approx(shares["sum"], rel=0.01)
        assert shares["avg"] < 0.5


def _refusals():
    with pytest.raises(ValueError, match="lossless must be 'auto', True or False; got 'yes'"):
        Communicator(lossless="yes")
    with pytest.raises(TypeError, match="got 1"):
        Communicator(lossless=1)
    with pytest.raises(MismatchError, match="disagree on lossless"):
        Communicator(lossless=dist.get_rank() == 0)
    with Communicator(transport="tcp", lossless=True) as comm:
        comm.all_reduce(gradients())
        assert comm._context.wire_bytes() == (0, 0)


def test_the_option_is_checked_and_one_host_has_no_wire():
    run_ranks(2, _refusals)
