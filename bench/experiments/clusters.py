"""What larger jobs and clouds bring: the cost of many peers, and links that cap each flow."""

import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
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
from bucketline import _core, wrap
from bucketline._microbenchmark.job import group_over

_JOB_SIZES = (16, 64, 128)
_ROW = 8  # the ranks along each side of a square mesh
_GBIT, _BYTES = 1, 16 * MIB

_RankMain = Callable[[str, int, int], dict[str, float]]  # takes a store's path, the size and a rank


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


def _form_groups_and_train(backend: str, path: str, size: int, rank: int) -> dict[str, float]:
    """The descriptors of a mesh's groups, and beside Gloo's those of a hook."""

    def listen_and_note(endpoint: _core.Endpoint) -> str:
        own_names.append(listen(endpoint))
        return own_names[-1]

    def descriptors() -> int:
        dist.barrier()
        count, _ = _held()
        dist.barrier()
        return count

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # newer versions rename two of the collectives
    # The rank passes for a host of its own.
    own_names, listen = list[str](), _core.Endpoint.listen_locally
    _core.Endpoint.listen_locally, _core.is_on_this_host = listen_and_note, own_names.__contains__
    at_first, _ = _held()
    dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=size)
    world = descriptors() - at_first
    rows, _ = dist.new_subgroups(_ROW)
    columns, _ = dist.new_subgroups_by_enumeration([[*range(i, size, _ROW)] for i in range(_ROW)])
    for group, count in itertools.product((None, rows, columns), (1, 16 * KIB)):
        part, whole = torch.ones(count), torch.ones(count * dist.get_world_size(group))
        dist.all_reduce(whole, group=group)
        dist.reduce_scatter_tensor(part, whole, group=group)
        dist.all_gather_into_tensor(whole, part, group)
        dist.broadcast(whole, group=group, group_src=0)
    with_groups = descriptors()
    figures: dict[str, float] = {"world": world, "groups": with_groups - at_first}
    if backend == "gloo":
        ddp = wrap(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))))
        for _ in range(12):
            ddp(torch.randn(2, 256).relu()).sum().backward()
        figures["hook"] = descriptors() - with_groups
    return figures


def _most_in_a_job(size: int, rank_main: _RankMain) -> dict[str, float]:
    (most,) = on_ranks(LocalRanks(1), _fork_ranks, size, rank_main, in_group=False)
    return most


def _fork_ranks(size: int, rank_main: _RankMain) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(size) as pool,
    ):
        ranks = pool.map(partial(rank_main, f"{folder}/store", size), range(size), 1)
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def set_up(run: Run) -> None:
    jobs = {size: _most_in_a_job(size, _set_up_and_use) for size in _JOB_SIZES}
    rows: list[Row] = [{"Ranks": size, **job} for size, job in jobs.items()]
    run.table("The most that a rank needs for a communicator over TCP, with 2 lanes", rows)


def descriptors(run: Run) -> None:
    gloo, ours = (
        _most_in_a_job(_ROW**2, partial(_form_groups_and_train, backend))
        for backend in ("gloo", "bucketline")
    )
    cases = {
        "A hook after 12 steps, against one Gloo group": (gloo["world"], gloo["hook"]),
        "The backend with three groups": (gloo["groups"], ours["groups"]),
    }
    rows: list[Row] = [{"Case": name, "Gloo": a, "Ours": b} for name, (a, b) in cases.items()]
    run.table(f"The most descriptors that one of {_ROW**2} ranks holds", rows)
    run.at_most("Ours / Gloo's, worst case", 2, max(b / a for a, b in cases.values()))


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
