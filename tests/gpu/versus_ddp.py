"""One rank of the race between plain `wrap` and stock DDP. Rank 0 prints JSON, a line a model."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline._microbenchmark import gpu_paths

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))

from train_lm import PLANNING_STEPS, LanguageModel, Text

# Width, layers and batch. The first has the blocks of GPT-2 small.
MODELS = {"bound by the GPU": (768, 12, 256), "bound by launches": (128, 24, 2)}
_STEPS_A_TURN = 5


class Trainer:
    def __init__(self, distribute, text, width, layers, batch):
        torch.manual_seed(0)
        self._device = text.held_out.device
        self.ddp = distribute(LanguageModel(width, layers).to(self._device))
        self._optimizer = torch.optim.AdamW(self.ddp.parameters(), 1e-4, fused=True)
        self._batches = text.batches(batch, seed=dist.get_rank())
        self.loss = None

    def time_steps(self, steps):
        """The mean. The host runs ahead of the device meanwhile, as it does in training."""
        batches = [next(self._batches) for _ in range(steps)]
        torch.get_device_module(self._device).synchronize()
        start = time.perf_counter()
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
                loss = self.ddp(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.ddp.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.loss = loss.item()
        return (time.perf_counter() - start) / steps


def race(text, shape, seconds):
    """They take turns, so that both meet the same load and the same clock rates."""
    stock, ours = (Trainer(way, text, *shape) for way in (DistributedDataParallel, bucketline.wrap))
    for trainer in (stock, ours):
        trainer.time_steps(PLANNING_STEPS + 2)
    times, deadline = {stock: [], ours: []}, time.monotonic() + seconds
    goes_on = torch.ones(1, device=text.held_out.device)
    while goes_on.item():
        for trainer in (stock, ours, ours, stock):
            times[trainer].append(trainer.time_steps(_STEPS_A_TURN))
        dist.broadcast(goes_on.fill_(time.monotonic() < deadline), 0)
    bucketline.state_of(ours.ddp).close()
    return {
        "stock": statistics.median(times[stock]),
        "ours": statistics.median(times[ours]),
        "losses": [stock.loss, ours.loss],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small models, for the stand-in")
    tiny = parser.parse_args().tiny
    device = gpu_paths.own_gpu()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    text = Text(None, device)
    for name, shape in MODELS.items():
        figures = race(text, (8, 1, 2) if tiny else shape, seconds=0 if tiny else 8)
        if dist.get_rank() == 0:
            print(json.dumps({"model": name, **figures}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
