"""Where the codec has little to gain: dense values, random bits and a fast link. And its memory."""

import random
import resource
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from bench.harness.cluster import Cluster, set_own_rate
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import KIB, MIB, Row, size_label
from bench.harness.traffic import interface_bytes
from bucketline import Communicator

_SIZES = (64 * KIB, MIB, 16 * MIB)
_RATES_GBIT = (1, 5, 10, None)
_SECONDS_A_TURN = 0.02
_DATA: dict[str, Callable[[int], torch.Tensor]] = {
    "Dense": lambda size: torch.randn(size // 4),
    "Autocast": lambda size: torch.randn(size // 4).bfloat16().float(),
    "Random bits": lambda size: torch.randint(256, (size,), dtype=torch.uint8).view(torch.float32),
}


def _bytes_ratio(usual: Communicator, plain: Communicator, data: torch.Tensor) -> float:
    def sent(comm: Communicator) -> int:
        comm.all_reduce(data.clone())
        return interface_bytes(lambda: comm.all_reduce(data.clone()))

    return sent(plain) / sent(usual)


def _time_ratio(usual: Communicator, plain: Communicator, data: torch.Tensor, turns: int) -> float:
    tensor = torch.empty_like(data)

    def seconds(comm: Communicator, calls: int) -> float:
        times = []
        for _ in range(calls):
            tensor.copy_(data)
            comm.barrier()
            start = time.perf_counter()
            comm.all_reduce(tensor, op="avg")
            times.append(time.perf_counter() - start)
        slowest = torch.tensor(statistics.median(times))
        comm.all_reduce(slowest, op="max")
        return float(slowest)

    calls = max(1, round(_SECONDS_A_TURN / max(seconds(usual, 3), seconds(plain, 3))))
    ratios = []
    for turn in range(turns):
        times = {
            comm: seconds(comm, calls) for comm in random.Random(turn).sample([usual, plain], 2)
        }
        ratios.append(times[usual] / times[plain])
    return statistics.median(ratios)


def _memory_growth(comm: Communicator) -> float:
    """MiB by which the peak rises from a message of 16 MiB to one of 256."""
    tensor = torch.randn(64 * MIB)
    peaks = []
    for part in (tensor[: 4 * MIB], tensor):
        comm.all_reduce(part)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KIB)
    return peaks[1] - peaks[0]


def _measure(rounds: int) -> tuple[float, dict[str, float], list[Row]]:
    torch.manual_seed(dist.get_rank())
    with Communicator(lossless=True) as packing:
        growth = _memory_growth(packing)
    rows: list[Row] = []
    with Communicator() as usual, Communicator(lossless=False) as plain:
        saved = {name: _bytes_ratio(usual, plain, make(16 * MIB)) for name, make in _DATA.items()}
        for gbit in _RATES_GBIT:
            set_own_rate(gbit)
            turns = 8 * rounds if gbit is None else rounds // 2 + 1
            for name in ("Dense", "Autocast"):
                row: Row = {"Link": f"{gbit} Gbit/s" if gbit else "Unlimited", "Values": name}
                for size in reversed(_SIZES):
                    row[size_label(size)] = _time_ratio(usual, plain, _DATA[name](size), turns)
                rows.append(row)
    return growth, saved, rows


def at_worst(run: Run) -> None:
    with Cluster(2, _RATES_GBIT[0]) as cluster:
        growth, saved, rows = on_ranks(cluster, _measure, run.rounds)[0]
    run.table("An all-reduce of float32 on 2 hosts: its time over that with `lossless=False`", rows)
    unlimited = [row for row in rows if row["Link"] == "Unlimited"]
    worst = max(float(row[size_label(size)]) for row in unlimited for size in _SIZES)
    run.at_most("That ratio on the unlimited link, worst case", 1.02, worst)
    run.at_least("Times fewer bytes: normally distributed float32", 1.12, saved["Dense"])
    run.at_most("Times as many bytes: random bits", 1.005, 1 / saved["Random bits"])
    run.at_most("MiB more memory for 256 MiB than for 16 MiB", 1, growth)
