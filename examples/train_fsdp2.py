"""Trains the language model of train_lm.py with FSDP2, on CPUs.

    torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py

Only the backend's name differs from a script for Gloo. Try `--backend gloo` to compare.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_lm import LanguageModel, Text, make_optimizer, positive, say, show_progress

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--backend", choices=("bucketline", "gloo"), default="bucketline")
parser.add_argument("--steps", type=positive, default=60)
parser.add_argument("--batch", type=positive, default=2, help="windows per rank and step")
arguments = parser.parse_args()

dist.init_process_group(arguments.backend)

torch.manual_seed(0)
model = LanguageModel(width=256, layers=4)
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)

text = Text(None, torch.device("cpu"))
batches = text.batches(arguments.batch, seed=dist.get_rank())
optimizer, schedule = make_optimizer(model, arguments.steps, rate=1e-3)
times = []
for step in range(1, arguments.steps + 1):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = model(next(batches))
    loss.backward()
    optimizer.step()
    schedule.step()
    times.append(time.perf_counter() - start)
    show_progress(f"step {step}/{arguments.steps}, loss {loss.item():.3f}", step, arguments.steps)

with torch.no_grad():
    held_out_loss = model(text.held_out).item()
say(f"{statistics.median(times) * 1e3:.1f} ms a step, held-out loss {held_out_loss:.4f}")
dist.destroy_process_group()
