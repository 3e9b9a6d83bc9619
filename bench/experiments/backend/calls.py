"""Times each call of torch.distributed. A size is that of the call's larger side."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

Case = tuple[str, int]  # a call and its size

_BATCHES = 3
_BATCH_SECONDS = 0.01


def slowest_time(call: Callable[[], object]) -> float:
    """The median over a few batches of the time that a call took on the slowest rank."""

    def batch(repeats: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        slowest = torch.tensor((time.perf_counter() - start) / repeats)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    # These batches also warm up, since the first calls touch fresh pages.
    repeats = 1
    while (seconds := batch(repeats)) * repeats < _BATCH_SECONDS:
        repeats *= 4
    return statistics.median([seconds, *(batch(repeats) for _ in range(_BATCHES - 1))])


def _there_and_back(tensor: torch.Tensor, rank: int) -> None:
    for call in (dist.recv, dist.send) if rank % 2 else (dist.send, dist.recv):
        call(tensor, rank ^ 1)


def time_calls(sizes: Sequence[int]) -> tuple[dict[Case, float], dict[Case, float]]:
    """Returns the seconds of each case, and a checksum of its result."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seconds, checksums = {}, {}
    for size in sizes:
        count = max(size // 4 // ranks, 1)
        whole, other = torch.empty(2, count * ranks)
        share, shares = torch.empty(count), list(whole.chunk(ranks)) if rank == 0 else None
        cases: dict[str, tuple[Callable[[], object], torch.Tensor]] = {
            "all_reduce": (partial(dist.all_reduce, whole), whole),
            "broadcast": (partial(dist.broadcast, whole, 0), whole),
            "reduce": (partial(dist.reduce, whole, 0), whole if rank == 0 else share),
            "all_gather": (partial(dist.all_gather_into_tensor, whole, share), whole),
            "reduce_scatter": (partial(dist.reduce_scatter_tensor, share, whole), share),
            "gather": (partial(dist.gather, share, shares, 0), whole),
            "scatter": (partial(dist.scatter, share, shares, 0), share),
            "all_to_all": (partial(dist.all_to_all_single, other, whole), other),
            "send+recv": (partial(_there_and_back, whole, rank), whole),
        }
        if size == sizes[0]:
            cases["barrier"] = (dist.barrier, share)
        for name, (call, result) in cases.items():
            whole.fill_(rank + 1)
            share.fill_(-rank - 1)
            call()
            checksums[name, size] = result.sum().item()
            seconds[name, size] = slowest_time(call)
    return seconds, checksums
