"""Run by test_real_clusters.py on each host of an emulated cluster. All have one hostname."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from with_outages import meet

from bench.harness.cluster import set_own_rate
from bucketline import CollectiveTimeout, Communicator, Error
from bucketline._microbenchmark.job import group_over

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def group_at(host, port):
    return group_over(dist.TCPStore(host, port, SIZE, is_master=RANK == 0), "test", RANK, SIZE)


def advertised_address(group):
    with Communicator(group) as comm:
        tensor = torch.ones(10_000)
        comm.all_reduce(tensor)
        assert (tensor == SIZE).all()
        assert comm._context.hosts == tuple(range(SIZE))
        return comm._context.locations[RANK].ip


def main(folder):
    del os.environ["GLOO_SOCKET_IFNAME"]
    ip(f"address add fd77::{RANK + 1}/64 dev eth0 nodad")
    ip(f"address add 10.78.0.{RANK + 1}/24 dev eth0 label eth0:second")
    first, second = f"10.77.0.{RANK + 1}", f"10.78.0.{RANK + 1}"

    # Rank 0 knows the rendezvous host, which is itself, only by the loopback.
    group = group_at("127.0.0.1" if RANK == 0 else "10.78.0.1", 29400)
    assert advertised_address(group) == second
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    assert advertised_address(group) == first
    os.environ["BUCKETLINE_SOCKET_IFNAME"] = "eth0:second"
    assert advertised_address(group) == second
    del os.environ["GLOO_SOCKET_IFNAME"], os.environ["BUCKETLINE_SOCKET_IFNAME"]
    over_ipv6 = group_at("fd77::1", 29401)
    assert advertised_address(over_ipv6) == f"fd77::{RANK + 1}"

    with pytest.raises(Error, match="ranks 1, 2, 3, 4 cannot share memory with rank 0"):
        Communicator(group, transport="shm")

    # The last leaf of the tree hears nothing for longer than the timeout.
    set_own_rate(0.01)
    with Communicator(group, timeout=2.5, lossless=False) as comm:
        tensor, start = torch.full((500_000,), float(RANK)), time.monotonic()
        comm.broadcast(tensor, algorithm="tree")
        comm.barrier()
        assert not tensor.any()
        assert time.monotonic() - start > 3
    set_own_rate(None)

    with Communicator(group, timeout=2) as comm:
        meet(folder, "connected")
        if RANK == 3:
            ip("link set eth0 down")
        meet(folder, "cut")
        with pytest.raises(CollectiveTimeout, match=r"rank 3 .* cut off") as caught:
            comm.all_reduce(tensor)
        assert caught.value.ranks == (3,)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
