"""Lets the backends take turns on one rank, each in a forked child.

Gloo would be slower in a process that has made a group of ours, since its calls then pass through
our kernels.
"""

import multiprocessing
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from bench.harness.ranks import join_group
from bucketline._comm.context import Context

# It returns the seconds of each case, and results on which the backends must agree.
Workload = Callable[[], tuple[dict[Any, float], object]]


def _take_turn(backend: str, store: str, workload: Workload) -> tuple[dict[Any, float], object]:
    # The calls carry constants, which lossless coding would shrink to nothing. The backend has no
    # option for that, and this process ends with its turn.
    Context.__init__.__kwdefaults__["lossless"] = False
    join_group(backend, store)
    outcome = workload()
    dist.destroy_process_group()
    return outcome


def in_turns(workload: Workload, folder: str, rounds: int) -> dict[Any, tuple[float, ...]]:
    """For each case, the median seconds of Gloo and of ours."""
    warnings.simplefilter("ignore", FutureWarning)
    times: dict[str, list[dict[Any, float]]] = {"gloo": [], "bucketline": []}
    results = []
    for turn in range(rounds):
        for backend, own in times.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                store = f"{folder}/{backend}-{turn}"
                seconds, result = pool.submit(_take_turn, backend, store, workload).result()
            own.append(seconds)
            results.append(result)
            torch.testing.assert_close(result, results[0], rtol=1e-3, atol=0)
    return {
        case: tuple(statistics.median(each[case] for each in own) for own in times.values())
        for case in times["gloo"][0]
    }
