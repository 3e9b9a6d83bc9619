"""All-reduces beside Gloo and three MPIs: in shared memory, over TCP and between hosts."""

import contextlib
import statistics

from bench.harness.cluster import Cluster, UnavailableError, wire_seconds
from bench.harness.ranks import LocalRanks
from bench.harness.run import Run
from bench.harness.tables import KIB, MIB, Row, size_label
from bench.harness.teams import Team, mpi_team, mpi_version, race, torch_team
from bench.harness.teams.serving import Case

_MPIS = {"Open MPI": "openmpi", "MPICH": "mpich", "Intel MPI": "impi-rt"}
_SIZES = (8, 512, *(4 * KIB * 4**power for power in range(9)))
_FEWER_SIZES = (8, 64 * KIB, MIB, 16 * MIB, 64 * MIB)


def _microseconds(entries: dict[str, tuple[Team, Case]], rounds: int) -> dict[str, float]:
    is_large = any(case["bytes"] >= 64 * MIB for _, case in entries.values())
    costs = race(entries, rounds // 3 + 1 if is_large else rounds)
    return {name: cost.time * 1e6 for name, cost in costs.items()}


def against_mpi(run: Run) -> None:
    rows: dict[int, Row] = {}
    with contextlib.ExitStack() as stack:
        mpis = {
            f"{name} {mpi_version(package)}": stack.enter_context(mpi_team(package))
            for name, package in _MPIS.items()
        }
        ours = stack.enter_context(torch_team(LocalRanks(2)))
        for size in _SIZES:
            entries = {name: (team, {"bytes": size}) for name, team in mpis.items()}
            entries |= ours.entries({"bytes": size}, "auto", "gloo", "scale")
            times = _microseconds(entries, run.rounds)
            rows[size] = {
                "Size": size_label(size),
                "Ours": times["auto"],
                **{name: times[name] for name in mpis},
                "Gloo": times["gloo"],
                "Scaling": times["scale"],
                "Best MPI / ours": min(times[name] for name in mpis) / times["auto"],
                "Ours / scaling": times["auto"] / times["scale"],
            }
    run.table("A float32 all-reduce on 2 local ranks, in µs", list(rows.values()))
    leads = [row["Best MPI / ours"] for size, row in rows.items() if size >= 16 * KIB]
    mean = statistics.geometric_mean(leads)
    run.say(f"From 16 KiB, the geometric mean of best MPI / ours is {mean:.2f}.")
    run.at_least("Best MPI / ours from 16 KiB, geometric mean", 2.2, mean)
    run.at_least("Best MPI / ours from 16 KiB, worst size", 1.5, min(leads))
    over_scaling = [row["Ours / scaling"] for size, row in rows.items() if size >= 16 * MIB]
    run.at_most("Ours / scaling from 16 MiB, worst size", 1.6, max(over_scaling))


def dtypes_and_lists(run: Run) -> None:
    cases = {dtype: {"dtype": dtype} for dtype in ("float32", "bfloat16", "float16")}
    cases["float32 in 600 tensors"] = {"tensors": 600}
    rows: list[Row] = []
    with torch_team(LocalRanks(2)) as team:
        for size in (150 * KIB, 1200 * KIB, 75 * MIB):
            entries = {name: (team, {"bytes": size, **case}) for name, case in cases.items()}
            rows.append({"Size": size_label(size), **_microseconds(entries, run.rounds)})
    run.table("An all-reduce on 2 local ranks, in µs", rows)


def crowded(run: Run) -> None:
    rows: list[Row] = [{"Size": size_label(size)} for size in _FEWER_SIZES]
    with torch_team(LocalRanks(8)) as team:
        for ranks in (4, 8):
            for size, row in zip(_FEWER_SIZES, rows, strict=True):
                case = {"bytes": size, "ranks": ranks}
                times = _microseconds(team.entries(case, "auto", "gloo"), run.rounds)
                row[f"Ours on {ranks}"] = times["auto"]
                row[f"Gloo / ours on {ranks}"] = times["gloo"] / times["auto"]
    run.table("A float32 all-reduce on 4 and on 8 local ranks, in µs", rows)


def _tcp_row(team: Team, link: str, ranks: int, size: int, rounds: int) -> Row:
    case = {"bytes": size, "ranks": ranks, "transport": "tcp"}
    # Long turns, since Linux adds up another thread's running time only now and then.
    ours, gloo = race(team.entries(case, "auto", "gloo"), rounds, turn_seconds=0.05).values()
    return {
        "Link": link,
        "Ranks": ranks,
        "Size": size_label(size),
        "Our time, ms": ours.time * 1e3,
        "Gloo's time / ours": gloo.time / ours.time,
        "Our processor, ns/B": ours.processor / size * 1e9,
        "Gloo's processor, ns/B": gloo.processor / size * 1e9,
        "Our processor / Gloo's": ours.processor / gloo.processor,
    }


def over_tcp(run: Run) -> None:
    with torch_team(LocalRanks(2)) as team:
        rows = [_tcp_row(team, "loopback", 2, size, run.rounds) for size in _FEWER_SIZES[1:]]
    worst = {"on loopback": max(row["Our processor / Gloo's"] for row in rows)}
    try:
        with Cluster(4, gbit=1) as cluster, torch_team(cluster) as team:
            limited = [
                _tcp_row(team, "1 Gbit/s", ranks, size, run.rounds // 2 + 1)
                for ranks in (2, 4)
                for size in (MIB, 16 * MIB)
            ]
        rows += limited
        worst["at 1 Gbit/s"] = max(row["Our processor / Gloo's"] for row in limited)
    except UnavailableError as error:
        run.say(f"The rate-limited links are left out, since {error}.")
    run.table("A float32 all-reduce over TCP", rows)
    for where, share in worst.items():
        run.at_most(f"Our processor time / Gloo's {where}, worst case", 0.7, share)


def on_shared_hosts(run: Run) -> None:
    size, gbit = 8 * MIB, 0.2
    rows: list[Row] = []
    for shape, control in (((4, 4), None), ((3, 1), None), ((2, 2, 2), None), ((2, 2, 2), "cubic")):
        with Cluster(shape, gbit) as cluster:
            if control:
                cluster.set_congestion_control(control)
            with torch_team(cluster) as team:
                entries = team.entries({"bytes": size}, "auto", "gloo")
                for codec in ("bf16", "int8"):
                    entries[codec] = (team, {"bytes": size, "compression": codec})
                ms = {
                    name: cost.time * 1e3 for name, cost in race(entries, run.slow_rounds).items()
                }
        rows.append(
            {
                "Ranks of each host": ", ".join(map(str, shape)),
                "Congestion control": control or "default",
                "Floor": wire_seconds(size, gbit, len(shape)) * 1e3,
                "Gloo": ms["gloo"],
                "Ours": ms["auto"],
                "With bf16": ms["bf16"],
                "With int8": ms["int8"],
                "Gloo / ours": ms["gloo"] / ms["auto"],
            }
        )
    run.table(f"An all-reduce of {size_label(size)} at {gbit:g} Gbit/s, in ms", rows)
