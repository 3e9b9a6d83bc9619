"""Finds the processor's cache sizes, from which the core sizes its slots and blocks."""

import os
from pathlib import Path

from bucketline._comm.rendezvous.machine import read


def cache_sizes(cpus: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """Bytes of the second level and of the last one, or zeros where Linux does not say."""
    folders = (cpus / f"cpu{min(os.sched_getaffinity(0))}" / "cache").glob("index*")
    kib = {read(each / "level"): int(read(each / "size").rstrip("K") or 0) for each in folders}
    return [1024 * kib.get("2", 0), 1024 * kib.get("3", kib.get("2", 0))]
