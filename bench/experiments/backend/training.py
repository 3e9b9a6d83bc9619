"""Times training steps of the example's transformer, and how soon a killed rank is named."""

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.experiments.backend.calls import slowest_time
from examples.train_lm import BYTE_VALUES, CONTEXT, Block, LanguageModel

Step = Callable[[], object]

_WIDTH, _LAYERS = 256, 4
_WINDOWS = 2  # for each rank and step


def _training_step(distribute: Callable[[LanguageModel], nn.Module]) -> Callable[[], float]:
    torch.manual_seed(0)
    model = distribute(LanguageModel(_WIDTH, _LAYERS))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(dist.get_rank())
    windows = torch.randint(BYTE_VALUES, (_WINDOWS, CONTEXT + 1))

    def step() -> float:
        optimizer.zero_grad()
        loss = model(windows)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _sharded(model: LanguageModel, mesh: DeviceMesh | None = None) -> nn.Module:
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def _replicated_and_sharded(model: LanguageModel) -> nn.Module:
    shape = (2, dist.get_world_size() // 2)
    return _sharded(model, init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard")))


def _pipeline_step() -> Step:
    rank, size = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(Block(_WIDTH), rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, size, loss_fn=nn.functional.mse_loss)
    batch = torch.randn(size, CONTEXT, _WIDTH)
    return partial(schedule.step, *[batch][: rank == 0], target=batch if rank == size - 1 else None)


def time_steps() -> tuple[dict[str, float], list[float]]:
    """Returns the seconds of each case, and the losses after some steps."""
    seconds, losses = {}, []
    for name, distribute in (("FSDP2 step", _sharded), ("DDP step", DistributedDataParallel)):
        step = _training_step(distribute)
        losses += [step() for _ in range(3)]
        seconds[name] = slowest_time(step, repeats=2)
    seconds["new_group"] = slowest_time(dist.new_group, repeats=3)
    return seconds, losses


def time_verdict(workload: str, log: Path) -> tuple[dict[str, float], list[int]]:
    """Kills the last rank. The others log when they raise, and rank 0 reports the latest."""
    victim = dist.get_world_size() - 1
    step = {
        "killed-in-fsdp2": partial(_training_step, _sharded),
        "killed-in-hsdp": partial(_training_step, _replicated_and_sharded),
        "killed-in-pipeline": _pipeline_step,
    }[workload]()
    step()
    dist.barrier()
    if dist.get_rank() == victim:
        _log_time(log)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        while True:
            step()
    except bucketline.PeerError as error:
        _log_time(log)
        if error.ranks != (victim,):
            raise
        dist.destroy_process_group()
    deadline = time.monotonic() + 60
    while len(times := [*map(float, log.read_text().split())]) <= victim:
        if time.monotonic() > deadline:
            raise TimeoutError("some rank did not raise")
        time.sleep(0.1)
    return {workload: max(times) - min(times)}, []


def _log_time(log: Path) -> None:
    with log.open("a") as file:
        file.write(f"{time.monotonic()}\n")
