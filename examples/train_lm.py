"""Trains a small transformer language model, with every gradient passing through Bucketline.

    torchrun --standalone --nproc-per-node 2 examples/train_lm.py --compare

The one line that differs from a stock DDP script is `bucketline.wrap(model)`.
"""

import argparse
import functools
import importlib.util
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import bucketline

CONTEXT = 64
BYTE_VALUES = 256
PLANNING_STEPS = 12  # Bucketline measures in these, so they are left out of both step times


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = self.query_key_value(self.attention_norm(x))
        query, key, value = mixed.unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Predicts each byte of a text from those before it."""

    def __init__(self, width: int, layers: int, trigrams: int = 0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))
        nn.init.normal_(self.tokens.weight, std=0.1)
        # Like a vocabulary of words, it is a large table of which a batch uses few rows.
        self.trigrams = None
        if trigrams:
            self.trigrams = nn.Embedding.from_pretrained(torch.zeros(trigrams, width), freeze=False)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss over windows of CONTEXT + 1 bytes."""
        x = self.tokens(windows[:, :-1]) + self.positions
        if self.trigrams is not None:
            first, second, third = (
                functional.pad(windows[:, :-1], (2, 0)).unfold(1, CONTEXT, 1).unbind(1)
            )
            hashes = (first * 263 + second) * 263 + third
            x = x + self.trigrams(hashes % self.trigrams.num_embeddings)
        logits = self.head(self.blocks(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Text:
    """The first nine tenths of a text to train on, and windows from the rest to test on."""

    def __init__(self, path: Path | None, device: torch.device) -> None:
        # Several of Python's help topics repeat others, and would leak into the held-out part.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        data = path.read_bytes() if path else "\n\n".join(paragraphs).encode()
        if len(data) < 20 * CONTEXT:
            raise ValueError(f"{path} has {len(data)} bytes; at least {20 * CONTEXT} are needed")
        values = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
        cut = len(values) * 9 // 10
        self._training = values[:cut].unfold(0, CONTEXT + 1, 1)
        self.unseen = values[cut:].unfold(0, CONTEXT + 1, CONTEXT)
        self.held_out = self.unseen[:: math.ceil(len(self.unseen) / 128)].long()

    def batches(self, size: int, seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        while True:
            starts = torch.randint(len(self._training), (size,), generator=generator)
            yield self._training[starts].long()


def make_optimizer(
    model: nn.Module, steps: int, rate: float
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    """AdamW, whose rate rises for 20 steps and then falls along a cosine."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95), fused=True)

    def share(step: int) -> float:
        return min(1, (step + 1) / 20) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, share)


def train(
    name: str,
    distribute: Callable[[nn.Module], nn.Module],
    text: Text,
    arguments: argparse.Namespace,
) -> tuple[nn.Module, float, float]:
    """Returns the trained DDP module, its median step in seconds and its held-out loss."""
    torch.manual_seed(0)
    model = LanguageModel(arguments.width, arguments.layers, arguments.trigrams)
    model.to(text.held_out.device)
    ddp = distribute(model)
    optimizer, schedule = make_optimizer(ddp, arguments.steps, arguments.lr)
    batches = text.batches(arguments.batch, seed=dist.get_rank())
    times = []
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = ddp(next(batches))
        loss.backward()
        optimizer.step()
        schedule.step()
        value = loss.item()  # on a GPU, this waits for the step
        times.append(time.perf_counter() - start)
        show_progress(
            f"{name}: step {step}/{arguments.steps}, loss {value:.3f}", step, arguments.steps
        )
    with torch.no_grad():
        held_out_loss = model(text.held_out).item()
    return ddp, statistics.median(times[PLANNING_STEPS:] or times), held_out_loss


def show_progress(line: str, step: int, steps: int) -> None:
    if sys.stdout.isatty():
        say(f"\r{line}", end="\n" if step == steps else "")
    elif step % math.ceil(steps / 5) == 0 or step == steps:
        say(line)


def say(text: object, end: str = "\n") -> None:
    if dist.get_rank() == 0:
        print(text, end=end, flush=True)


def join_job() -> torch.device:
    """Takes a GPU if there is any. NCCL refuses ranks that share one, so those meet over Gloo."""
    is_built_with_cuda = importlib.util.find_spec("bucketline._cuda") is not None
    device, gpus = torch.device("cpu"), torch.cuda.device_count() if is_built_with_cuda else 0
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--compare", action="store_true", help="train with stock DDP first")
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's help topics)")
    parser.add_argument("--steps", type=positive, default=120)
    parser.add_argument("--batch", type=positive, default=8, help="windows per rank and step")
    parser.add_argument("--width", type=positive, default=256, help="a multiple of 4")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument(
        "--trigrams",
        type=positive,
        default=0,
        metavar="ROWS",
        help="also embed each three bytes in a row, by their hash",
    )
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--plan", default="auto", help="a plan's name, or a saved profile")
    parser.add_argument("--compression", choices=("fp16", "bf16", "int8", "int4"))
    parser.add_argument("--staleness", type=int, choices=(0, 1), default=0)
    parser.add_argument(
        "--overlap-forward", action="store_true", help="send into the next forward pass too"
    )
    parser.add_argument("--gpu-transport", choices=("auto", "nccl", "peer"), default="auto")
    parser.add_argument("--save-profile", type=Path, metavar="FILE")
    parser.add_argument("--save-timeline", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.width % 4:
        parser.error("--width must be a multiple of 4, the number of attention heads")
    if arguments.save_profile and arguments.steps < PLANNING_STEPS:
        parser.error(f"--save-profile needs at least {PLANNING_STEPS} steps")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error(f"start this with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = join_job()
    try:
        text = Text(arguments.text, device)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    say(f"Training on {dist.get_world_size()} ranks ({device.type})")

    results = {}
    if arguments.compare:
        results["stock DDP"] = train("stock DDP", DistributedDataParallel, text, arguments)[1:]
    wrap = functools.partial(
        bucketline.wrap,
        plan=arguments.plan,
        compression=arguments.compression,
        staleness=arguments.staleness,
        overlap_forward=arguments.overlap_forward,
        gpu_transport=arguments.gpu_transport,
    )
    ddp, step_time, loss = train("Bucketline", wrap, text, arguments)
    results["Bucketline"] = (step_time, loss)

    state = bucketline.state_of(ddp)
    say(f"\n{state.report()}\n\n{'':<12}{'step time':>12}{'held-out loss':>16}")
    for name, (step_time, loss) in results.items():
        say(f"{name:<12}{step_time * 1e3:>9.1f} ms{loss:>16.4f}")
    if dist.get_rank() == 0 and arguments.save_profile:
        state.save_profile(arguments.save_profile)
    if dist.get_rank() == 0 and arguments.save_timeline:
        state.save_timeline(arguments.save_timeline)
    state.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
