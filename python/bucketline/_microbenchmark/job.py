"""Runs a function on every rank: of the torchrun job, or of local processes started here."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist

from bucketline._errors import Error

RankMain = Callable[[dist.ProcessGroup], int]


def group_over(store: dist.Store, name: str, rank: int, size: int) -> dist.ProcessGroup:
    """A group without a backend. That is enough to introduce ranks, even where Gloo cannot run."""
    return dist.ProcessGroup(dist.PrefixStore(name, store), rank, size)


def join_job(main: RankMain) -> int:
    store, rank, size = next(dist.rendezvous("env://"))
    return _run(main, group_over(store, "cli", rank, size))


def start_local_job(main: RankMain, ranks: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Forking spares each rank the seconds that importing torch takes.
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=_local_rank, args=(main, f"{folder}/store", rank, ranks))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            return _first_failure(processes)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()


def _first_failure(processes: list[multiprocessing.context.ForkProcess]) -> int:
    running = {process.sentinel: process for process in processes}
    # A failure leaves the rank that prints some time to finish.
    status, patience = 0, None
    while running and (ended := multiprocessing.connection.wait(list(running), patience)):
        for sentinel in ended:
            process = running.pop(cast(int, sentinel))
            process.join()
            if process.exitcode == -signal.SIGPIPE:
                return 128 + signal.SIGPIPE  # the reader has left, which is no rank's failure
            if process.exitcode:
                status, patience = status or max(process.exitcode, 1), 3.0
    return status


def _local_rank(main: RankMain, path: str, rank: int, size: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    sys.exit(_run(main, group_over(dist.FileStore(path, -1), "cli", rank, size)))


def _run(main: RankMain, group: dist.ProcessGroup) -> int:
    try:
        return main(group)
    except (RuntimeError, TypeError, ValueError) as error:
        # The ranks fail alike, so the first that is not at fault speaks for all.
        at_fault = error.ranks if isinstance(error, Error) else ()
        if group.rank() == min(set(range(group.size())) - set(at_fault), default=0):
            print(f"bucketline: {' '.join(str(error).split())}", file=sys.stderr)
        return 1 if isinstance(error, RuntimeError) else 2
