"""Collectives on either device."""

import functools
import itertools
import os

import pytest
import torch
from on_device import delay, each_device, each_device_and_size, gpu_only, run_on

from bucketline import Communicator, MismatchError
from bucketline._options import HALVING_ALGORITHMS
from comm.reference import (
    ALGORITHMS,
    COMPLEX,
    FLOATS,
    INTEGERS,
    noise,
    reduced,
    whole_numbers,
)
from ordering import meet
from pretended_hosts import pretend_hosts

# An error bound for each codec, over the largest magnitude.
CODECS = {"fp16": 2**-9, "bf16": 2**-6, "int8": 2**-5, "int4": 2**-3}


def _algorithms(device):
    return (*ALGORITHMS, "nccl") if device.type == "cuda" else ALGORITHMS


def _as_this_rank_likes(tensor, rank):
    """Ranks differ in layout: one tensor, a list with odd cuts, or a strided view."""
    if rank % 3 == 2:
        return torch.stack([tensor, tensor], dim=1)[:, 0]
    return (
        tensor.clone() if rank % 3 == 0 else [part.clone() for part in tensor.tensor_split([1, 4])]
    )


def _flat(tensors):
    return (torch.cat(tensors) if isinstance(tensors, list) else tensors).cpu()


def _every_collective(comm, device, algorithms=None):
    rank, size = comm.rank, comm.world_size
    for algorithm, share in itertools.product(algorithms or _algorithms(device), (0, 5, 300_001)):
        count, options = share * size, {"algorithm": algorithm}
        own, total = whole_numbers(rank, count), reduced(size, count)
        everywhere, at_root, copied, whole = (
            _as_this_rank_likes(own.to(device), rank + shift) for shift in range(4)
        )
        part = _as_this_rank_likes(torch.empty(share, device=device), rank + 1)
        comm.all_reduce(everywhere, **options)
        comm.reduce(at_root, root=1, **options)
        comm.broadcast(copied, root=1, **options)
        comm.reduce_scatter(part, whole, **options)
        comm.all_gather(whole, part, **options)
        expected = [total, total if rank == 1 else own, whole_numbers(1, count), total]
        for actual, wanted in zip([everywhere, at_root, copied, whole], expected, strict=True):
            assert torch.equal(_flat(actual), wanted), (algorithm, share)


def _every_dtype(comm, device):
    cases = [
        *itertools.product(FLOATS, ["sum", "avg", "max"]),
        *itertools.product(INTEGERS, ["sum", "min", "prod"]),
        *itertools.product(COMPLEX, ["sum"]),
    ]
    for (dtype, op), algorithm in itertools.product(cases, ["auto", "direct"]):
        tensor = whole_numbers(comm.rank, 1237, dtype, op).to(device)
        comm.all_reduce(tensor, op=op, algorithm=algorithm)
        tolerance = {} if op == "avg" and dtype.itemsize > 2 else {"rtol": 0, "atol": 0}
        wanted = reduced(comm.world_size, 1237, dtype, op)
        torch.testing.assert_close(tensor.cpu(), wanted, **tolerance)


def _averages(comm, device):
    """Summing first would overflow, and a rounded 1/P would be off by 0.2%."""
    for dtype, value in ((torch.float16, 49152), (torch.bfloat16, 1), (torch.float32, 2.0**127)):
        for layout in range(3):
            own = torch.full((600 * comm.world_size,), value, dtype=dtype, device=device)
            everywhere, at_root, whole = (
                _as_this_rank_likes(own, comm.rank + layout) for _ in range(3)
            )
            comm.all_reduce(everywhere, op="avg")
            comm.reduce(at_root, op="avg", root=1)
            comm.reduce_scatter(share := torch.empty_like(own[:600]), whole, op="avg")
            for each in (everywhere, at_root, whole, share):
                assert _flat(each).eq(value).all(), (dtype, layout)


def _bits_of_the_host(comm, device):
    exact = [{"algorithm": algorithm} for algorithm in ALGORITHMS if algorithm != "auto"]
    compressed = [{"compression": codec} for codec in CODECS]
    mean = sum(noise(rank, 200_003) for rank in range(comm.world_size)) / comm.world_size
    for options in exact + compressed:
        on_host, on_device = noise(comm.rank, 200_003), noise(comm.rank, 200_003).to(device)
        for tensor in (on_host, on_device):
            comm.all_reduce(list(tensor.tensor_split([3, 70_000])), op="avg", **options)
        assert torch.equal(on_device.cpu(), on_host), options
        bound = 6 * CODECS.get(options.get("compression"), 1e-6)
        assert (on_device.cpu() - mean).abs().max() < bound, options


def _halves(comm, device):
    total = reduced(comm.world_size, 300_001)
    for algorithm in sorted({"auto", *HALVING_ALGORITHMS}.intersection(_algorithms(device))):
        tensor = whole_numbers(comm.rank, 300_001).to(device)
        comm._context.run("all_reduce", tensor, algorithm=algorithm, half="reduce_scatter")
        own = torch.zeros(300_001, dtype=torch.bool, device=device)
        for start, end in comm._context.own_elements(tensor, algorithm, None):
            own[start:end] = True
        tensor.masked_fill_(~own, -1)
        comm._context.run("all_reduce", tensor, algorithm=algorithm, half="all_gather")
        assert torch.equal(tensor.cpu(), total), algorithm


def _lanes_on_a_side_stream(comm, device):
    backend = torch.get_device_module(device)
    own = whole_numbers(comm.rank, 400_000).to(device)
    side = backend.Stream()
    side.wait_stream(backend.current_stream())
    with backend.stream(side):
        tensors, works = [torch.zeros_like(own) for _ in range(4)], []
        for index, tensor in enumerate(tensors):
            delay(device)
            tensor.copy_(own)
            options = {"lane": index % 2, "algorithm": ("auto", "ring")[index // 2]}
            works.append(comm.all_reduce(tensor, async_op=True, **options))
        # Its memory must not go to the next tensor while the collective still writes to it.
        comm.all_reduce(own.clone(), async_op=True)
        bystander = torch.zeros_like(own)
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert torch.equal(tensor.cpu(), reduced(comm.world_size, 400_000))
    comm.barrier()
    backend.current_stream().wait_stream(side)
    assert all(work.is_completed() for work in works)
    assert not bystander.any()


def _results(device):
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"  # for the second lane
    with Communicator(timeout=60) as comm:
        for check in (_every_collective, _every_dtype, _averages, _bits_of_the_host, _halves):
            check(comm, device)
        _lanes_on_a_side_stream(comm, device)


def _mismatch(device):
    with Communicator(timeout=60) as comm:
        tensor = torch.ones(1000, device=device)
        comm.all_reduce(tensor)
        comm.barrier()
        meet()
        with pytest.raises(MismatchError, match="rank 1 has"):
            # The kernels are launched and wait for each other, until the watchdog aborts them.
            (comm.broadcast if comm.rank == 1 else comm.all_reduce)(tensor)
            comm.barrier()
    with Communicator(timeout=60) as comm:
        comm.all_reduce(tensor.fill_(1))
        assert tensor.eq(comm.world_size).all()


@each_device_and_size
def test_collectives_and_a_mismatch(kind, world_size):
    run_on(kind, world_size, _results, _mismatch)


def _on_hosts(hosts, device):
    pretend_hosts(hosts)
    with Communicator(timeout=60) as comm:
        assert comm._context.hosts == hosts
        _every_collective(comm, device, ["hierarchical"])
        _bits_of_the_host(comm, device)
        for codec, dtype in itertools.product(CODECS, [torch.float32, torch.float16]):
            if dtype.itemsize == 2 and codec in ("fp16", "bf16"):
                continue
            on_host = [noise(comm.rank, 200_003, dtype), noise(9, 200_003, dtype) / 100]
            on_device = [each.to(device, copy=True) for each in on_host]
            for tensor, residual in (on_host, on_device):
                options = {"op": "avg", "compression": codec}
                comm._context.run("all_reduce", tensor, residuals=residual, **options)
            assert torch.equal(_flat(on_device), _flat(on_host)), (codec, dtype)


@each_device
def test_hosts_with_several_ranks(kind):
    shapes = [(0, 0, 2, 2), (0, 1, 0, 0)]
    run_on(kind, 4, *(functools.partial(_on_hosts, hosts) for hosts in shapes))


def _beyond_the_fusion_buffer(device):
    with Communicator(timeout=60) as comm:
        ramp = torch.arange(36_000_000, device=device).remainder(1021).float()
        for shift, options in enumerate([{}, {"algorithm": "ring"}, {"compression": "fp16"}]):
            tensors = _as_this_rank_likes(ramp * 2 * comm.rank, comm.rank + shift)
            comm.all_reduce(tensors, op="avg", **options)
            assert torch.equal(_flat(tensors), ramp.cpu()), options
        share = torch.empty_like(ramp.chunk(2)[0])
        comm.reduce_scatter(share, ramp)
        comm.all_gather(whole := torch.empty_like(ramp), share)
        assert torch.equal(whole, 2 * ramp)


@gpu_only
def test_calls_beyond_the_fusion_buffer(kind):
    run_on(kind, 2, _beyond_the_fusion_buffer)
