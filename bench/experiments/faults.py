"""Kills or stops random ranks at random moments, and checks what the other ranks make of it.

Each fault gets a job of its own on this machine, with random size, transport and collectives.
"""

import concurrent.futures
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

import torch
import torch.distributed as dist

import bucketline
from bench.harness.ranks import LocalRanks, on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bucketline._microbenchmark.job import group_over
from bucketline._options import HOST_ALGORITHMS

_TIMEOUT = 1.5
_HANG_SECONDS = 30.0
_FAULTS_A_ROUND, _JOBS_AT_ONCE = 8, 6
# The signal that causes each fault, and what the other ranks must raise.
_FAULTS = {
    "kill": (signal.SIGKILL, "PeerError"),
    "stop": (signal.SIGSTOP, "CollectiveTimeout"),
    "mismatch": (signal.SIGUSR1, "MismatchError"),
    "ctrl-c": (signal.SIGINT, "PeerError"),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    fault: str
    problems: list[str]
    delays: list[float]  # from the fault to each rank's exception
    interrupted_after: float = 0.0


def _run_collectives(comm: bucketline.Communicator, seed: int, ready: Callable[[], None]) -> None:
    """Until one raises. The ranks draw the same calls."""
    chance, size = random.Random(seed), comm.world_size
    surplus: list[int] = []
    signal.signal(signal.SIGUSR1, lambda *_: surplus.append(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ready()
    for step in itertools.count():
        pending = []
        for lane in range(chance.randint(1, 2)):
            pattern = torch.arange(int(2 ** chance.uniform(0, 18)) + len(surplus)) + step
            tensor, root = pattern * (comm.rank + 1), chance.randrange(size)
            algorithm = chance.choice(("auto", *HOST_ALGORITHMS))
            if chance.random() < 0.7:
                work = comm.all_reduce(tensor, algorithm=algorithm, lane=lane, async_op=True)
                pending.append((work, tensor, pattern * (size * (size + 1) // 2)))
            else:
                comm.broadcast(tensor, root=root, algorithm=algorithm, lane=lane)
                pending.append((None, tensor, pattern * (root + 1)))
        for work, tensor, expected in pending:
            if work is not None:
                work.wait()
            if not torch.equal(tensor, expected):
                raise ArithmeticError("wrong result")


def _rank(pipe: Connection, store: str, rank: int, size: int, transport: str, seed: int) -> None:
    group = group_over(dist.FileStore(store, -1), "soak", rank, size)
    with bucketline.Communicator(group, transport=transport, timeout=_TIMEOUT) as comm:
        comm.barrier()
        try:
            _run_collectives(comm, seed, partial(pipe.send, None))
        except (Exception, KeyboardInterrupt) as error:
            pipe.send(
                (type(error).__name__, getattr(error, "ranks", ()), time.monotonic(), str(error))
            )
            # Half of the survivors vanish without a word, which must not get them the blame.
            if (seed + rank) % 2:
                os._exit(0)


def _inject(seed: int) -> Outcome:
    chance, context = random.Random(seed), multiprocessing.get_context("fork")
    size, transport = chance.randint(5, 6), chance.choice(("shm", "tcp"))
    victim, fault = chance.randrange(size), chance.choice(list(_FAULTS))
    cause, expected = _FAULTS[fault]
    pipes, processes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                receiver, sender = context.Pipe(duplex=False)
                given = (sender, f"{folder}/store", rank, size, transport, seed)
                processes.append(context.Process(target=_rank, args=given))
                processes[-1].start()
                sender.close()
                pipes.append(receiver)
            if not all(pipe.poll(_HANG_SECONDS) and pipe.recv() is None for pipe in pipes):
                return Outcome(fault, [f"seed {seed}: hang in set-up"], [])
            time.sleep(chance.uniform(0, 0.05))
            absent = {"kill": {victim}, "stop": {victim}}.get(fault, set())
            if fault == "ctrl-c":
                # So that the victim is deep in a wait.
                absent = {(victim + 1) % size}
                os.kill(cast(int, processes[(victim + 1) % size].pid), signal.SIGSTOP)
                time.sleep(chance.uniform(0.2, 0.3))
            os.kill(cast(int, processes[victim].pid), cause)
            struck = time.monotonic()

            problems, delays, interrupted_after = [], [], 0.0
            for rank in set(range(size)) - absent:
                processes[rank].join(max(0, struck + _HANG_SECONDS - time.monotonic()))
                if processes[rank].exitcode != 0:
                    problems.append(f"seed {seed}: hang or crash on rank {rank}")
                    continue
                kind, blamed, raised_at, message = pipes[rank].recv()
                delays.append(raised_at - struck)
                if kind == "KeyboardInterrupt" and rank == victim:
                    interrupted_after = delays.pop()
                    continue
                if kind == "ArithmeticError":
                    problems.append(f"seed {seed}: wrong result on rank {rank}")
                elif (kind, blamed) != (expected, (victim,)):
                    problems.append(f"seed {seed}: wrong blame, not on {victim}: {kind}: {message}")
            return Outcome(fault, problems, delays, interrupted_after)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _inject_all(faults: int) -> list[Outcome]:
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(_JOBS_AT_ONCE, context) as pool:
        return list(pool.map(_inject, range(faults)))


def soak(run: Run) -> None:
    faults = run.rounds * _FAULTS_A_ROUND
    # In a fresh process, which has no threads yet and so may fork.
    (outcomes,) = on_ranks(LocalRanks(1), _inject_all, faults, in_group=False)
    if problems := [problem for outcome in outcomes for problem in outcome.problems]:
        raise RuntimeError("\n".join(problems))
    rows: list[Row] = []
    for fault in sorted({outcome.fault for outcome in outcomes}):
        own = [outcome for outcome in outcomes if outcome.fault == fault]
        delays = [delay for outcome in own for delay in outcome.delays]
        times = {"Median": statistics.median(delays), "Longest": max(delays)}
        rows.append({"Fault": fault, "Jobs": len(own), **times})
    run.table(f"Seconds until a rank names the culprit, with a timeout of {_TIMEOUT} s", rows)
    slowest = max(outcome.interrupted_after for outcome in outcomes)
    run.say(f"Ctrl-C raised `KeyboardInterrupt` in the waiting rank within {slowest:.2f} s.")
