"""Prints the bytes that a step of MiniLM sends between two pretended hosts.

Run it under torchrun on 2 ranks, once as it is and once through tests/python_on_stand_in.py.
"""

import sys
from pathlib import Path

import torch.distributed as dist

import bucketline

sys.path += [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

from bench.workloads.pretrained import MINILM
from pretended_hosts import pretend_hosts

if __name__ == "__main__":
    dist.init_process_group("gloo")
    pretend_hosts((0, 1))
    model = MINILM.fetched()(dist.get_rank())
    ddp = bucketline.wrap(model, gpu_network="tcp", lossless=True, plan="single")
    for _ in range(5):
        model.step(ddp)
    if dist.get_rank() == 0:
        print(bucketline.state_of(ddp).report().wire_bytes_per_step)
    bucketline.state_of(ddp).close()
    dist.destroy_process_group()
