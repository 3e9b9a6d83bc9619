"""A job's first steps, in which the hook measures and plans, against stock DDP's."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.harness.cluster import Cluster
from bench.harness.ranks import Hosts, LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.harness.training_job import Trainee
from bench.workloads.pretrained import MINILM
from bench.workloads.real_models import Transformer
from bench.workloads.scenarios import RANKS, RESNET, fit

_STEPS = 30
_Make = Callable[[int], Trainee]


def _job(make: _Make, is_ours: bool, steps: int) -> list[float]:
    """The time of each step. The first includes wrapping the model."""
    model = make(dist.get_rank())
    wrap = partial(bucketline.wrap, lossless=False) if is_ours else DistributedDataParallel
    gc.collect()
    dist.barrier()
    moments = [time.perf_counter()]
    ddp = wrap(model, gradient_as_bucket_view=True, init_sync=False)
    for _ in range(steps):
        model.step(ddp)
        moments.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(moments)]


def _both(make: _Make) -> list[list[float]]:
    _job(make, is_ours=False, steps=2)  # so that neither pays for what a process does once
    return [_job(make, is_ours, _STEPS) for is_ours in (False, True)]


def _row(name: str, hosts: Hosts, make: _Make) -> Row:
    stock, ours = on_ranks(hosts, _both, make)[0]
    return {
        "Job": name,
        "Stock DDP, s": sum(stock),
        "Ours, s": sum(ours),
        "Ours / stock": sum(ours) / sum(stock),
        "Longest / usual step, stock": max(stock) / statistics.median(stock),
        "Longest / usual step, ours": max(ours) / statistics.median(ours),
    }


def first_steps(run: Run) -> None:
    rows = [
        _row(
            "A transformer of 40 MiB, 2 local ranks",
            LocalRanks(2),
            partial(Transformer, width=512, layers=4),
        )
    ]
    replay = fit(RESNET, 1, 0.2, 1)
    with Cluster(RANKS, replay.gbit) as cluster:
        name = f"The replayed resnet, {RANKS} hosts at {replay.gbit:.1g} Gbit/s"
        rows.append(_row(name, cluster, replay.replayed({}, 0).make))
    make = MINILM.fetched()
    with Cluster(2, 1.5) as cluster:
        rows.append(_row(f"{MINILM.name}, 2 hosts at 1.5 Gbit/s", cluster, make))
    run.table(f"Wrapping and the first {_STEPS} steps, with `lossless=False`", rows)
    run.at_most("Ours / stock DDP, worst case", 1.02, max(row["Ours / stock"] for row in rows))
    longest = max(row["Longest / usual step, ours"] for row in rows)
    run.at_most("Our longest step / our usual one, worst case", 2, longest)
