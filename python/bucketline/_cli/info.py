"""Show what was built. Under torchrun, also check the cluster's links and the GPUs' paths.

examples:
  bucketline info --json
  torchrun --nnodes 2 --nproc-per-node 4 ... -m bucketline info
"""

import argparse
import json
import os
import platform
from functools import partial
from typing import TYPE_CHECKING, Any

import bucketline
from bucketline import _text
from bucketline._cli import progress

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_TABLES = ("ranks", "links", "gpu_paths")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(arguments: argparse.Namespace) -> int:
    if "RANK" in os.environ:
        from bucketline._microbenchmark.job import join_job

        return join_job(partial(_check_cluster, arguments.json))
    _show(_describe_build(), arguments.json)
    return 0


def _describe_build() -> dict[str, Any]:
    import torch

    from bucketline import _core
    from bucketline._comm import gpu

    return {
        "version": bucketline.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "compiler": _core.COMPILER,
        "instruction_set": _core.instruction_set(),
        "transports": ["shm", "tcp"] if _core.can_share_memory() else ["tcp"],
        **gpu.describe(),
    }


def _check_cluster(as_json: bool, group: "ProcessGroup") -> int:
    from bucketline._microbenchmark import gpu_paths, links

    def announce(number: int, total: int) -> None:
        if group.rank() == 0:
            progress.show(f"measuring link {number} of {total}")

    cluster = links.survey(group, announce) | gpu_paths.survey(group)
    if group.rank() == 0:
        progress.clear()
        _show(_describe_build() | cluster, as_json)
    return 0


def _show(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        if name not in _TABLES:
            print(f"{name.replace('_', ' '):<20}{_cell(value)}")
    for rows in map(facts.get, _TABLES):
        if rows:
            cells = [list(rows[0]), *([*map(_cell, row.values())] for row in rows)]
            print("", *_text.table(cells), sep="\n")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2f}"
    return "none" if value is None else str(value)
