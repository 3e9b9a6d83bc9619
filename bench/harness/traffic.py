"""Counts bytes at the network interface of an emulated host."""

from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist


def interface_bytes(action: Callable[[], object]) -> int:
    """What this rank's host sends while all ranks run `action`, headers included."""

    def so_far() -> int:
        dist.barrier()
        counters = Path("/proc/net/dev").read_text().partition("eth0:")[2].split()
        dist.barrier()
        return int(counters[8])

    before = so_far()
    action()
    return so_far() - before
