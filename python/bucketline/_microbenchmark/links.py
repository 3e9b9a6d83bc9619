"""Checks a cluster: where each rank is, and how fast the links of the ring are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from bucketline._comm.communicator import Communicator
from bucketline._microbenchmark.job import group_over
from bucketline._microbenchmark.timing import seconds_per_call

_PROBE_BYTES = 8 << 20


def survey(
    group: dist.ProcessGroup, announce: Callable[[int, int], None]
) -> dict[str, list[dict[str, Any]]]:
    """Calls `announce(number, total)` before each link."""
    with Communicator(group, lanes=1) as comm:
        hosts = comm._context.hosts
        line = sorted(range(comm.world_size), key=hosts.__getitem__)
        pairs = list(zip(line, line[1:] + line[:1], strict=True)) if len(line) > 1 else []
        # One link at a time, so that none slows another.
        figures = torch.zeros(len(pairs), 2, dtype=torch.float64)
        for index, pair in enumerate(pairs):
            announce(index + 1, len(pairs))
            if comm.rank in pair:
                members = group_over(group.get_group_store(), f"{pair}", pair.index(comm.rank), 2)
                figures[index] = torch.tensor(_measure_link(members))
            comm.barrier()
        comm.all_reduce(figures, op="max")

    def transport(rank: int, other: int) -> str:
        return "shm" if hosts[rank] == hosts[other] else "tcp"

    return {
        "ranks": [
            {
                "rank": rank,
                "host": location.hostname,
                "address": location.ip or None,
                "transports": sorted({transport(rank, other) for other in line if other != rank}),
            }
            for rank, location in enumerate(comm._context.locations)
        ],
        "links": [
            {
                "from": sender,
                "to": receiver,
                "transport": transport(sender, receiver),
                "latency_us": latency * 1e6,
                "gbit": 8 * _PROBE_BYTES / seconds / 1e9,
            }
            for (sender, receiver), (latency, seconds) in zip(pairs, figures.tolist(), strict=True)
        ],
    }


def _measure_link(pair: dist.ProcessGroup) -> tuple[float, float]:
    with Communicator(pair, lanes=1, lossless=False) as comm:
        probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8)
        return (
            seconds_per_call(comm, comm.barrier),
            seconds_per_call(comm, partial(comm.broadcast, probe), warmup=1),
        )
