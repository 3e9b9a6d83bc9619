"""The torch.distributed backend beside Gloo."""

import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from bench.experiments.backend.calls import Case, time_calls
from bench.experiments.backend.training import time_steps
from bench.experiments.backend.turns import Workload, in_turns
from bench.harness.cluster import Cluster
from bench.harness.ranks import Hosts, LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import KIB, MIB, Row, size_label


def _measure(run: Run, hosts: Hosts, workload: Workload) -> dict[Any, tuple[float, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(hosts, in_turns, workload, folder, run.slow_rounds, in_group=False)[0]


def _calls(run: Run, hosts: Hosts, where: str, sizes: Sequence[int]) -> dict[Case, float]:
    times = _measure(run, hosts, partial(time_calls, sizes))
    gains = {case: gloo / ours for case, (gloo, ours) in times.items()}
    rows = [
        {"Call": call} | {size_label(size): gains.get((call, size), "") for size in sizes}
        for call in dict.fromkeys(call for call, _ in gains)
    ]
    run.table(f"Gloo's time / ours on {where}", rows)
    return gains


def on_one_host(run: Run) -> None:
    steps: list[Row] = []
    for ranks in (2, 4):
        hosts, where = LocalRanks(ranks), f"{ranks} local ranks"
        gains = _calls(run, hosts, where, (8, 64 * KIB, MIB, 64 * MIB))
        run.at_least(f"Gloo / ours on {where}, worst call and size", 2, min(gains.values()))
        small = min(gains["all_reduce", size] for size in (8, 64 * KIB))
        run.at_least(f"Gloo / ours on {where}, all-reduce up to 64 KiB", 10, small)
        times = _measure(run, hosts, time_steps)
        for name, (gloo, ours) in times.items():
            ms = {"Gloo": gloo * 1e3, "Ours": ours * 1e3}
            steps.append({"Training": name, "Ranks": ranks, **ms, "Gloo / ours": gloo / ours})
        gloo, ours = times["FSDP2 step"]
        run.at_least(f"Gloo / ours on {where}, FSDP2 step", 2, gloo / ours)
    run.table("The example's transformer on local ranks, in ms", steps)


def on_a_network(run: Run) -> None:
    with Cluster(4, gbit=1) as cluster:
        gains = _calls(run, cluster, "4 hosts at 1 Gbit/s", (KIB, 64 * KIB, 4 * MIB))
    run.at_least("Gloo / ours on rate-limited links, worst call and size", 1, min(gains.values()))
