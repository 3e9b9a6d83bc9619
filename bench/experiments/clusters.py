"""What larger jobs and clouds bring: the cost of many peers, and links that cap each flow."""

import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import bucketline
from bench.harness.cluster import Cluster, wire_seconds
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import KIB, MIB, Row
from bucketline._microbenchmark.job import group_over

_JOB_SIZES = (16, 64, 128)
_GBIT, _BYTES = 1, 16 * MIB


def _held() -> tuple[int, float]:
    """Descriptors, and MiB that no other process shares."""
    private = re.findall(r"Private_\w+: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return len(list(Path("/proc/self/fd").iterdir())), sum(map(int, private)) / KIB


def _set_up_and_use(path: str, size: int, rank: int) -> dict[str, float]:
    torch.set_num_threads(1)
    store = dist.FileStore(path, -1)
    tensors = [torch.ones(count // 4) for count in (8, 64 * KIB, 4 * MIB)]
    at_first, _ = _held()
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size)
    gloo.barrier().wait()
    (with_gloo, memory), start = _held(), time.monotonic()
    with bucketline.Communicator(group_over(store, "ours", rank, size), transport="tcp") as comm:
        seconds, (idle, _) = time.monotonic() - start, _held()
        for tensor in tensors:
            comm.all_reduce(tensor, lane=0)
            comm.all_reduce(tensor, lane=1)
        used, memory_in_use = _held()
        gloo.barrier().wait()
    return {
        "Set-up, s": seconds,
        "Gloo's descriptors": with_gloo - at_first,
        "Ours at first": idle - with_gloo,
        "Ours in use": used - with_gloo,
        "Our memory, MiB": memory_in_use - memory,
    }


def _job_of(size: int) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(size) as pool,
    ):
        ranks = pool.map(partial(_set_up_and_use, f"{folder}/store", size), range(size), 1)
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def set_up(run: Run) -> None:
    jobs = {size: on_ranks(LocalRanks(1), _job_of, size, in_group=False)[0] for size in _JOB_SIZES}
    rows: list[Row] = [{"Ranks": size, **job} for size, job in jobs.items()]
    run.table("The most that a rank needs for a communicator over TCP, with 2 lanes", rows)
    share = jobs[64]["Ours in use"] / jobs[64]["Gloo's descriptors"]
    run.at_most("Our descriptors / Gloo's at 64 ranks", 2, share)


def _time_all_reduces(rounds: int) -> list[float]:
    """Ours and Gloo's. Ours needs some traffic first, in which it tries several connections."""

    def seconds_of(call: Callable[[torch.Tensor], object]) -> float:
        dist.barrier()
        start = time.monotonic()
        call(tensor)
        return time.monotonic() - start

    tensor = torch.zeros(_BYTES // 4)
    with bucketline.Communicator(lossless=False) as comm:
        ours = [seconds_of(comm.all_reduce) for _ in range(2 + rounds)]
    gloos = [seconds_of(dist.all_reduce) for _ in range(3)]
    return [statistics.mean(ours[2:]), statistics.median(gloos)]


def capped_flows(run: Run) -> None:
    shares = {}
    for flows in (1, 4):
        with Cluster(2, _GBIT) as cluster:
            cluster.cap_flows(_GBIT / flows)
            times = on_ranks(cluster, _time_all_reduces, run.rounds)[0]
        shares[flows] = [wire_seconds(_BYTES, _GBIT, 2) / each for each in times]
    rows: list[Row] = [
        {"A flow's cap, Gbit/s": _GBIT / flows, "Ours": ours, "Gloo": gloo}
        for flows, (ours, gloo) in shares.items()
    ]
    run.table(f"The share of a {_GBIT} Gbit/s link that an all-reduce of 16 MiB fills", rows)
    run.at_least("Share of the link, if four flows fill it", 0.9, shares[4][0])
