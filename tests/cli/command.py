"""Runs the `bucketline` command in processes that have imported torch already."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from bucketline._cli import main
from ranks import run_ranks


def run_command(arguments, *, as_job=False, cwd=".", stderr=None):
    """With `as_job` it runs on 2 ranks, as torchrun would start them. `stderr` may be a path."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "stdout"), Path(folder, "stderr")]
        for path in paths:
            path.touch()
        outputs = paths[0], stderr or paths[1]
        statuses = run_ranks(1 + as_job, _main, arguments, Path(cwd).resolve(), outputs)
        return subprocess.CompletedProcess(arguments, max(statuses), *map(Path.read_text, paths))


def _main(arguments, folder, outputs):
    if dist.get_world_size() > 1:
        _become_a_rank_of_torchrun()
    dist.destroy_process_group()
    os.chdir(folder)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    return main(arguments)


def _become_a_rank_of_torchrun():
    global agent_store  # it must outlive the command, as the agent's does
    agent_store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port, rank = [agent_store.port], str(dist.get_rank())
    dist.broadcast_object_list(port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(*port), RANK=rank, LOCAL_RANK=rank)
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True")
