"""Connects a job's GPUs, to find out by which path each pair would talk."""

import os
from typing import Any

import torch
import torch.distributed as dist

from bucketline._comm import gpu
from bucketline._comm.communicator import Communicator
from bucketline._errors import Error

_TIMEOUT = 60.0


def own_gpu() -> torch.device:
    """This rank's, which becomes the current one. Ranks share GPUs if there are too few."""
    if not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU and a CUDA build of torch")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def connect(comm: Communicator, device: torch.device) -> gpu.Gpu:
    """A communicator chooses its path at its first CUDA call."""
    tensor = torch.ones(1, device=device)
    comm.all_reduce(tensor)
    comm.barrier()
    return comm._context.gpu


def survey(group: dist.ProcessGroup) -> dict[str, list[Any]]:
    """Empty unless there are several ranks, and all can use a GPU."""
    with Communicator(group, lanes=1) as comm:
        all_have_gpus = torch.tensor(int(gpu.is_built() and torch.cuda.is_available()))
        comm.all_reduce(all_have_gpus, op="min")
    if not all_have_gpus or comm.world_size == 1:
        return {}
    found = {transport: _try_transport(group, transport) for transport in ("auto", "peer")}
    within = {transport: path for transport, (path, _) in found.items()}
    between = {transport: path and "nccl" for transport, path in within.items()}
    hosts, rows = comm._context.hosts, []
    for rank, host in enumerate(hosts):
        near = [other for other, its in enumerate(hosts) if its == host and other != rank]
        far = [other for other, its in enumerate(hosts) if its != host]
        rows += [
            {"from": rank, "to": to, **by} for to, by in ((near, within), (far, between)) if to
        ]
    problems = dict.fromkeys(problem for _, problem in found.values() if problem)
    return {"gpu_paths": rows, "gpu_problems": list(problems)}


def _try_transport(group: dist.ProcessGroup, transport: str) -> tuple[str | None, str]:
    """The path within a host, or None if the GPUs do not connect, and what went wrong."""
    try:
        with Communicator(group, lanes=1, gpu_transport=transport, timeout=_TIMEOUT) as comm:
            connected = connect(comm, own_gpu())
    except Error as error:
        return None, str(error)
    return connected.path, connected.fallback_cause
