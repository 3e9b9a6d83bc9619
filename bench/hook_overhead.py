"""What communication adds to a real training step, with stock DDP and with Bucketline.

    torchrun --standalone --nproc-per-node 2 -m bench.hook_overhead

The model is the example's transformer with 40 MiB of gradients. The floor is DDP with a hook that
sends nothing. The three take turns step by step, so that all meet the same machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.tables import print_table
from examples.train_lm import PLANNING_STEPS, LanguageModel, Text, positive

_FLOOR = "sending nothing"


def _sending_nothing(model: nn.Module) -> nn.Module:
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, noop_hook)
    return ddp


def _stepper(ddp: nn.Module, text: Text, batch: int) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=1e-4, fused=True)
    batches = text.batches(batch, seed=dist.get_rank())

    def step() -> float:
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        ddp(next(batches)).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--batch", type=positive, default=2, help="windows per rank and step")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    text = Text(None, torch.device("cpu"))
    ways = {
        _FLOOR: _sending_nothing,
        "stock DDP": DistributedDataParallel,
        "Bucketline": bucketline.wrap,
    }
    modules = {name: wrap(LanguageModel(width=376, layers=6)) for name, wrap in ways.items()}
    steppers = [_stepper(ddp, text, arguments.batch) for ddp in modules.values()]
    rounds = [[step() for step in steppers] for _ in range(PLANNING_STEPS + arguments.steps)]

    # A step is over when the slowest rank's is, also where no gradients make the others wait.
    times = torch.tensor(rounds[PLANNING_STEPS:]) * 1e3
    dist.all_reduce(times, dist.ReduceOp.MAX)
    steps = dict(zip(ways, times.T, strict=True))
    added = {
        name: statistics.median((each - steps[_FLOOR]).tolist()) for name, each in steps.items()
    }
    if dist.get_rank() == 0:
        print(bucketline.state_of(modules["Bucketline"]).report())
        print_table(
            [
                {
                    "way": name,
                    "step ms": statistics.median(each.tolist()),
                    "added ms": added[name],
                    "added/stock": added[name] / added["stock DDP"],
                }
                for name, each in steps.items()
            ]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
