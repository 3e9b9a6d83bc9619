"""What Linux says of this machine. Hostnames do not tell machines or their networks apart."""

import os
import socket
from pathlib import Path


def machine_id() -> str:
    """Containers and network namespaces on one machine share it."""
    return read("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def network_id() -> str:
    """Processes that share it have one loopback."""
    return f"{machine_id()} {Path('/proc/self/ns/net').resolve().name}"


def cache_sizes(cpus: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """Bytes of the second level and of the last one, or zeros where Linux does not say."""
    folders = (cpus / f"cpu{min(os.sched_getaffinity(0))}" / "cache").glob("index*")
    kib = {read(each / "level"): int(read(each / "size").rstrip("K") or 0) for each in folders}
    return [1024 * kib.get("2", 0), 1024 * kib.get("3", kib.get("2", 0))]


def read(path: Path | str) -> str:
    """One of the kernel's files, or nothing where a sandbox hides it."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
