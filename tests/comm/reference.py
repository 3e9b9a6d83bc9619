"""Inputs that every rank can make for every other, and what the collectives must make of them."""

import functools

import torch

from bucketline._options import HOST_ALGORITHMS

ALGORITHMS = ("auto", *HOST_ALGORITHMS)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
_FOLDS = {
    "min": torch.minimum,
    "max": torch.maximum,
    "prod": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def _remembered(make):
    """Making the inputs takes longer than the collectives, and every algorithm gets the same."""
    cached = functools.lru_cache(maxsize=16)(make)
    return functools.wraps(make)(lambda *arguments, **named: cached(*arguments, **named).clone())


@_remembered
def whole_numbers(rank, count, dtype=torch.float32, op="sum"):
    """Small enough that a reduction is exact in any order and any dtype."""
    generator = torch.Generator().manual_seed(1000 * count + rank)
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    low, high = (1, 3) if op == "prod" else (0 if dtype == torch.uint8 else -12, 13)
    values = torch.randint(low, high, (count,), generator=generator).to(dtype)
    return values + 1j * values.flip(0) if dtype.is_complex else values


@_remembered
def reduced(world_size, count, dtype=torch.float32, op="sum"):
    inputs = [whole_numbers(rank, count, dtype, op) for rank in range(world_size)]
    total = functools.reduce(_FOLDS.get(op, torch.add), inputs)
    if op != "avg":
        return total
    if dtype.is_complex:
        return torch.view_as_complex(torch.view_as_real(total) / world_size)
    return (total.double() / world_size).to(dtype)


@_remembered
def noise(rank, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def assert_same_bits_everywhere(comm, tensor):
    own = tensor.contiguous().view(-1).view(torch.uint8)
    everyone = torch.empty(comm.world_size, own.numel(), dtype=torch.uint8)
    comm.all_gather(everyone, own)
    assert (everyone == own).all()
