"""Times training steps of the example's transformer."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from bench.experiments.backend.calls import slowest_time
from examples.train_lm import BYTE_VALUES, CONTEXT, LanguageModel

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


def _sharded(model: LanguageModel) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def time_steps() -> tuple[dict[str, float], list[float]]:
    """Returns the seconds of each case, and the losses after some steps."""
    seconds, losses = {}, []
    for name, distribute in (("FSDP2 step", _sharded), ("DDP step", DistributedDataParallel)):
        step = _training_step(distribute)
        losses += [step() for _ in range(3)]
        seconds[name] = slowest_time(step)
    return seconds, losses
