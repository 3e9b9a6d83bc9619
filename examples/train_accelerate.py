"""Trains the language model of train_lm.py under Accelerate.

torchrun --standalone --nproc-per-node 2 examples/train_accelerate.py
"""

import argparse
import itertools

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from train_lm import LanguageModel, Text, positive

import bucketline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=positive, default=200)
steps = parser.parse_args().steps

accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    gradient_accumulation_steps=2,
    kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb=1)],
)
model = LanguageModel(width=128, layers=2)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
state = bucketline.attach(model)

batches = Text(None, accelerator.device).batches(4, seed=accelerator.process_index)
for windows in itertools.islice(batches, 2 * steps):
    with accelerator.accumulate(model):
        loss = model(windows)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

accelerator.print(f"final loss {loss.item():.3f}")
accelerator.print(state.report())
accelerator.end_training()
