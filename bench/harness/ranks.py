"""Runs a function on every rank of this machine, or of an emulated cluster."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bench.harness.cluster import Cluster
from bench.harness.processes import run_all

Result = TypeVar("Result")

# Or glibc returns the gradients' memory after each step in some runs, and keeps it in others.
_STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


class LocalRanks:
    """Like a cluster of one host, but it needs no privileges."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def run(
        self, command: Sequence[str], *, environment: Mapping[str, str] | None = None
    ) -> list[str]:
        shared = {"WORLD_SIZE": str(self.ranks), "GLOO_SOCKET_IFNAME": "lo", **(environment or {})}
        return run_all([(command, {**shared, "RANK": str(rank)}) for rank in range(self.ranks)])


Hosts = Cluster | LocalRanks


def on_ranks(
    hosts: Hosts, function: Callable[..., Result], *arguments: Any, in_group: bool = True
) -> list[Result]:
    """Returns each rank's result. With `in_group`, the ranks first make a Gloo process group."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments, in_group)))
        hosts.run([sys.executable, "-m", __name__, folder], environment=_STEADY_MALLOC)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(hosts.ranks)]


def join_group(backend: str, store: str | Path) -> None:
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


def _serve_call(folder: Path) -> None:
    import torch.distributed as dist

    function, arguments, in_group = pickle.loads((folder / "call").read_bytes())
    if in_group:
        join_group("gloo", folder / "store")
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(function(*arguments)))
    if in_group:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    _serve_call(Path(sys.argv[1]))
