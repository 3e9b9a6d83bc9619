"""Run by test_real_clusters.py on each rank of an emulated cluster, whose links it breaks."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bench.harness.cluster import set_own_port
from bucketline import CollectiveTimeout, Communicator, PeerError
from bucketline._microbenchmark.job import group_over

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def goodbye(group, folder):
    """Rank 0 is done while its data is still queued, and closes during the outage."""
    for kind in ("broadcast", "send"):
        comm, tensor = (
            Communicator(group, timeout=60, lossless=False),
            torch.full((2000,), float(RANK)),
        )
        comm.barrier()
        if RANK == 0:
            throttle("tbf rate 8kbit burst 2k limit 1m")
            comm.broadcast(tensor) if kind == "broadcast" else comm.send(tensor, 1)
            # It drops what rank 0 sends, while rank 1's questions still arrive.
            throttle("pfifo limit 0")
            (repair := threading.Timer(1.1, throttle, ["noqueue"])).start()
            comm.close()
            repair.join()
        else:
            comm.broadcast(tensor) if kind == "broadcast" else comm.recv(tensor, 0)
            assert not tensor.any()
            with pytest.raises(PeerError, match="exited or closed the communicator without"):
                comm.barrier()
            comm.close()
        meet(folder, kind)


def cut_off(group, folder):
    """The last host has two ranks. With more than one other host, they need no sign but silence."""
    lost = (SIZE - 2, SIZE - 1)
    meet(folder, "started")
    with Communicator(group, timeout=2) as comm:
        meet(folder, "connected")
        if SIZE - 1 == RANK and len(set(comm._context.hosts)) == 2:
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        elif SIZE - 1 == RANK:
            set_own_port(is_connected=False)
        meet(folder, "cut")
        with pytest.raises(CollectiveTimeout, match="cut off") as caught:
            comm.barrier()
        assert caught.value.ranks == lost, caught.value


def throttle(queue):
    subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", *queue.split()], check=True)


def meet(folder, name):
    (folder / f"{name}-{RANK}").touch()
    while len(list(folder.glob(f"{name}-*"))) < SIZE:
        time.sleep(0.01)


if __name__ == "__main__":
    case, folder = sys.argv[1], Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), SIZE)
    {"goodbye": goodbye, "cut_off": cut_off}[case](group_over(store, "test", RANK, SIZE), folder)
