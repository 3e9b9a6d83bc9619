"""Run by test_shared_hosts.py on each rank. Prints how many vectors each call put on the link."""

import json
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from bucketline import Communicator


def sent_bytes():
    (line,) = (each for each in Path("/proc/net/dev").read_text().splitlines() if "eth0:" in each)
    return int(line.split(":")[1].split()[8])


def main():
    dist.init_process_group("gloo")
    with Communicator(lossless=False) as comm:
        tensor, sent = torch.empty(1 << 20), {}
        calls = {
            "exact": partial(comm.all_reduce, tensor, op="avg"),
            "int8": partial(comm.all_reduce, tensor, op="avg", compression="int8"),
            "ring": partial(comm.all_reduce, tensor, op="avg", algorithm="ring"),
        }
        for name, call in calls.items():
            tensor.fill_(comm.rank)
            before = sent_bytes()
            comm.barrier()
            call()
            comm.barrier()
            sent[name] = (sent_bytes() - before) / tensor.nbytes
            assert torch.allclose(tensor, torch.tensor((comm.world_size - 1) / 2))
        place = [int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        print(json.dumps({"hosts": comm._context.hosts, "place": place, "sent": sent}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
