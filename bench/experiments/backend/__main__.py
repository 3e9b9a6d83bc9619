"""The torch.distributed backend beside Gloo, with its targets. The links need root."""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence

from bench.experiments.scoreboard.report import KIB, MIB, Targets, micros, print_table, size_label
from bench.harness.cluster import Cluster
from bench.harness.processes import child, wait_for_ranks

_SIZES = (8, 512, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 64 * MIB)
_LINK_SIZES = (KIB, 64 * KIB, 4 * MIB)
_LINK_GBIT = 1.0

# Seconds, by backend and case: the median over the rounds.
Times = dict[str, dict[str, float]]


def _run_locally(ranks: int, program: Sequence[str]) -> str:
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --no-python"
    command = [sys.executable, *launcher.split(), f"--nproc-per-node={ranks}", *program]
    with tempfile.TemporaryFile("w+") as output:
        variables = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo"]
        with child([*variables, *command], stdout=output) as process:
            wait_for_ranks([process], timeout=3600)
        output.seek(0)
        return output.read()


def _run_on_hosts(ranks: int, program: Sequence[str]) -> str:
    with Cluster(ranks, _LINK_GBIT) as cluster:
        return cluster.run(program, capture=True)[0]


def _measure(
    workload: str,
    ranks: int,
    rounds: int,
    sizes: Sequence[int] = (),
    run: Callable[[int, Sequence[str]], str] = _run_locally,
) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [workload, folder, str(rounds), *map(str, sizes)]
        printed = run(ranks, [sys.executable, "-m", "bench.experiments.backend.rank", *arguments])
    return {
        backend: {case: statistics.median(each[case] for each in turns) for case in turns[0]}
        for backend, turns in json.loads(printed).items()
    }


def _gains(times: Times) -> dict[str, float]:
    return {case: times["gloo"][case] / ours for case, ours in times["bucketline"].items()}


def _print_calls(title: str, times: Times, sizes: Sequence[int]) -> dict[str, dict[int, float]]:
    gains: dict[str, dict[int, float]] = {}
    for case, gain in _gains(times).items():
        call, size = case.split()
        gains.setdefault(call, {})[int(size)] = gain
    rows = [
        [call, *(f"{by_size[size]:.2f}" if size in by_size else "" for size in sizes)]
        for call, by_size in gains.items()
    ]
    rows += [
        [f"all_reduce, {backend}, µs", *(micros(times[backend][f"all_reduce {n}"]) for n in sizes)]
        for backend in times
    ]
    print_table(f"Gloo's time over ours, {title}", ["Call", *map(size_label, sizes)], rows)
    return gains


def _calls(targets: Targets, ranks: int, rounds: int, sizes: Sequence[int] | None) -> None:
    sizes, where = sizes or _SIZES, f"{ranks} local ranks"
    gains = _print_calls(where, _measure("calls", ranks, rounds, sizes), sizes)
    for call, by_size in gains.items():
        targets.at_least(f"{call}, {where}, worst size", 2, min(by_size.values()))
    if small := [gain for size, gain in gains["all_reduce"].items() if size <= 64 * KIB]:
        targets.at_least(f"all_reduce up to 64 KiB, {where}, worst size", 10, min(small))


def _links(targets: Targets, ranks: int, rounds: int, sizes: Sequence[int] | None) -> None:
    sizes, where = sizes or _LINK_SIZES, f"{ranks} hosts at {_LINK_GBIT:g} Gbit/s"
    gains = _print_calls(where, _measure("calls", ranks, rounds, sizes, _run_on_hosts), sizes)
    for call, by_size in gains.items():
        targets.at_least(f"{call}, {where}, worst size", 1, min(by_size.values()))


def _training(targets: Targets, ranks: int, rounds: int, sizes: object) -> None:
    times = _measure("training", ranks, rounds)
    gains = _gains(times)
    rows = [
        [case, *(f"{times[backend][case] * 1e3:.1f}" for backend in times), f"{gain:.2f}"]
        for case, gain in gains.items()
    ]
    print_table(f"Training on {ranks} local ranks, in ms", ["", *times, "Gain"], rows)
    targets.at_least(f"FSDP2 step, {ranks} local ranks", 2, gains["FSDP2 step"])


def _faults(targets: Targets, ranks: int, rounds: int, sizes: object) -> None:
    for workload in ("killed-in-fsdp2", "killed-in-hsdp", "killed-in-pipeline"):
        (seconds,) = _measure(workload, ranks, rounds)["bucketline"].values()
        targets.at_most(f"{workload}, {ranks} ranks: seconds until all name it", 1, seconds)


_SECTIONS = {"calls": _calls, "training": _training, "links": _links, "faults": _faults}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.experiments.backend", description=__doc__
    )
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4, 6, 8), default=[2, 4])
    parser.add_argument("--rounds", type=int, default=3, help="turns for each backend")
    parser.add_argument("--sizes", type=int, nargs="+", metavar="BYTES")
    arguments = parser.parse_args()
    targets = Targets()
    for name in arguments.only:
        for ranks in arguments.ranks:
            _SECTIONS[name](targets, ranks, arguments.rounds, arguments.sizes)
    print_table("Targets", ["Case", "Target", "Measured", ""], targets.rows)


if __name__ == "__main__":
    main()
