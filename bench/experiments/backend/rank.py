"""One rank of the benchmark: rank.py WORKLOAD FOLDER ROUNDS [SIZE ...]

The backends take turns, each in a forked child. Gloo would be slower in a process that has made a
group of ours, since its calls then pass through our kernels.
"""

import json
import multiprocessing
import os
import sys
import warnings
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from bench.experiments.backend import calls, training

BACKENDS = ("gloo", "bucketline")


def _take_turn(
    pipe: Connection, backend: str, workload: str, place: Path, sizes: list[int]
) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, f"file://{place}", timedelta(minutes=2), size, rank)
    if workload == "calls":
        outcome = calls.time_calls(sizes)
    elif workload == "training":
        outcome = training.time_steps()
    else:
        outcome = training.time_verdict(workload, place.with_suffix(".kill"))
    pipe.send(outcome)
    if dist.is_initialized():
        dist.destroy_process_group()


def main(workload: str, folder: str, rounds: str, *sizes: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    is_fatal = workload.startswith("killed")
    times: dict[str, list[dict[str, float]]] = {}
    results = []
    for turn in range(int(rounds)):
        for backend in BACKENDS[1:] if is_fatal else BACKENDS:
            receiver, sender = multiprocessing.Pipe(duplex=False)
            job = (backend, workload, Path(folder, f"{backend}-{turn}"), [*map(int, sizes)])
            process = multiprocessing.get_context("fork").Process(
                None, _take_turn, None, (sender, *job)
            )
            process.start()
            process.join()
            if is_fatal and process.exitcode == -9:
                continue
            if process.exitcode:
                sys.exit(f"{workload} failed over {backend}")
            seconds, result = receiver.recv()
            times.setdefault(backend, []).append(seconds)
            results.append(result)
            torch.testing.assert_close(result, results[0], rtol=1e-3, atol=0)
    if os.environ["RANK"] == "0":
        print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
