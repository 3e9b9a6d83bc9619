"""An all-reduce in two calls, which the hook sends before and after the optimizer's step."""

import itertools

import pytest
import torch
import torch.distributed as dist

from bucketline._comm.context import Context
from comm.reference import noise
from pretended_hosts import pretend_hosts
from ranks import run_ranks

WAYS = [
    *itertools.product(["ring", "direct", "hierarchical"], [None]),
    *itertools.product(["direct", "hierarchical"], ["fp16", "int8", "int4"]),
]


def _check(context, sizes, algorithm, compression):
    options = {"algorithm": algorithm, "compression": compression}
    values = noise(context.rank, sum(sizes), torch.float32)
    errors = values / 1000
    results = []
    for half in ("both", "reduce_scatter"):
        flat, residual = values.clone(), errors.clone()
        residuals = residual.split(sizes) if compression else None
        context.run(
            "all_reduce", flat.split(sizes), residuals=residuals, op="avg", half=half, **options
        )
        results.append((flat, residual))
    (whole, whole_residual), (halved, halved_residual) = results
    assert torch.equal(halved_residual, whole_residual)

    is_own = torch.zeros(len(values), dtype=torch.bool)
    for start, stop in context.own_elements(halved.split(sizes), algorithm, compression):
        is_own[start:stop] = True
    owners = is_own.int()
    dist.all_reduce(owners)
    assert owners.eq(1).all()
    assert torch.equal(halved[is_own], whole[is_own])

    halved[~is_own] = torch.nan
    context.run("all_reduce", halved.split(sizes), half="all_gather", **options)
    assert torch.equal(halved, whole), options


def _halves(hosts):
    pretend_hosts(hosts)
    context = Context(None, lanes=1, transport="auto", timeout=60)
    for sizes, way in itertools.product([[1], [300, 7, 1000], [900_001, 5]], WAYS):
        _check(context, sizes, *way)
    with pytest.raises(ValueError, match="'tree' cannot run in two halves"):
        context.run("all_reduce", torch.ones(4), algorithm="tree", half="reduce_scatter")
    context.close()


@pytest.mark.parametrize("hosts", ["aaa", "abaa"])
def test_two_halves_give_the_bits_of_the_whole(hosts):
    run_ranks(len(hosts), _halves, hosts)
