"""Run by torchrun. A rank is killed in the first attempt, and the second must work."""

import os
import signal

import torch
import torch.distributed as dist

import bucketline
from bucketline._microbenchmark.job import group_over

# The launcher's store outlives the first attempt, with all that was written to it.
store, rank, size = next(dist.rendezvous("env://"))
with bucketline.Communicator(group_over(store, "job", rank, size)) as comm:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == 0 and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    tensor = torch.ones(1)
    comm.all_reduce(tensor)
    os.write(1, f"attempt {attempt} rank {rank} sum {tensor.item()}\n".encode())
