"""Runs a test's function, or a script, on several ranks, each a process of its own."""

import datetime
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rank_template"])
_TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


def run_python(*arguments, under_torchrun=False, **options):
    """Runs Python to its end as a user would, alone or on 2 ranks, and captures what it prints."""
    launcher = _TORCHRUN.split() if under_torchrun else []
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 240, **options}
    command = [sys.executable, *launcher, *arguments]
    return subprocess.run(command, env=environment, text=True, **options)


def run_ranks(world_size, function, *args, timeout=240, backend="gloo", victims=(), **kwargs):
    """Returns what `function(*args, **kwargs)` returned on each rank.

    The function must be importable, and finds the default process group ready. Ranks in `victims`
    are expected to die or hang: their result is None, and they are killed at the end.
    """
    # Before Python 3.12.8, the server does not inherit sys.path.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], {}
        try:
            for rank in range(world_size):
                receiver, sender = _CONTEXT.Pipe()
                job = (rank, world_size, backend, f"{folder}/store", dict(os.environ))
                process = _CONTEXT.Process(target=_main, args=(sender, job, function, args, kwargs))
                process.start()
                sender.close()
                processes.append(process)
                pipes[receiver] = rank
            results = _collect(pipes, victims, timeout)
            _expect_clean_exits(processes, pipes, victims)
            return [results.get(rank) for rank in range(world_size)]
        finally:
            for process in processes:
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(pipes, victims, timeout):
    waiting = {pipe: rank for pipe, rank in pipes.items() if rank not in victims}
    deadline = time.monotonic() + timeout
    results = {}
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        assert ready, f"ranks {sorted(waiting.values())} still ran after {timeout} s"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                error, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise AssertionError(f"rank {rank} died") from None
            assert error is None, f"rank {rank} failed:\n{error}"
    return results


def _expect_clean_exits(processes, pipes, victims):
    survivors = {pipe: rank for pipe, rank in pipes.items() if rank not in victims}
    for pipe in survivors:
        pipe.send_bytes(b"exit")
    for rank in survivors.values():
        processes[rank].join(60)
        assert processes[rank].exitcode == 0, f"rank {rank} exited with {processes[rank].exitcode}"


def _main(pipe, job, function, args, kwargs):
    rank, world_size, backend, store, environment = job
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    Path("/proc/self/comm").write_text(f"rank {rank}")  # for whoever has to look at a hang
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    try:
        dist.init_process_group(
            backend,
            init_method=f"file://{store}",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=120),
        )
        outcome = (None, function(*args, **kwargs))
    except BaseException:
        outcome = (traceback.format_exc(), None)
    # Plain pickle copies tensors; multiprocessing's would share them with a process about to exit.
    pipe.send_bytes(pickle.dumps(outcome))
    # Gloo fails a rank whose peer has left, so all leave together.
    pipe.recv_bytes()
