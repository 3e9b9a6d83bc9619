"""One of two ranks that measure gpu_network="tcp". Start it through on_two_hosts.py.

Rank 0 prints a line of JSON for each figure at once, so that a hang loses only the rest.
"""

import argparse
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline import _streams
from bucketline._microbenchmark import gpu_paths
from bucketline._microbenchmark.timing import seconds_per_call

sys.path += [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

from bench.harness.cluster import wire_seconds
from pretended_hosts import pretend_hosts

GBIT = float(os.environ.get("LINK_GBIT", 0))
_WARM_UP_STEPS = 2
_BATCH = (16, 128)


def say(**figures):
    if dist.get_rank() == 0:
        print(json.dumps({"gbit": GBIT, **figures}), flush=True)


def finish(device):
    _streams.current(device).synchronize()


def _bert(tiny):
    """The check downloads nothing, so the weights are random unless the machine has them."""
    import transformers

    torch.manual_seed(0)
    kind = transformers.BertForSequenceClassification
    if tiny:
        sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24}
        return kind(transformers.BertConfig(**sizes)), "a tiny BERT"
    try:
        model = kind.from_pretrained("google-bert/bert-base-uncased", local_files_only=True)
    except OSError:
        return kind(transformers.BertConfig()), "bert-base with random weights"
    return model.train(), "bert-base"


def _train(ddp, device, steps):
    optimizer = torch.optim.AdamW(ddp.parameters(), 2e-5, fused=True)
    torch.manual_seed(dist.get_rank())
    times = []
    for _ in range(_WARM_UP_STEPS + steps):
        # Like the words of a text, most of these tokens are among the first few.
        tokens = (30_000 ** torch.rand(_BATCH)).long().to(device)
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = ddp(tokens, labels=tokens[:, 0] % 2).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        finish(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP_STEPS:]), loss.item()


def training(device, stock_group, tiny):
    ways = (
        partial(DistributedDataParallel, process_group=stock_group),
        partial(bucketline.wrap, gpu_network="tcp"),
    )
    results = []
    for distribute in ways:
        model, name = _bert(tiny)
        results.append(_train(distribute(model.to(device)), device, steps=1 if tiny else 7))
    (stock, ours), losses = zip(*results, strict=True)
    say(model=name, stock=stock, ours=ours, losses=losses)


def all_reduce(device, stock_group, tiny):
    """Of random bits, which no codec shrinks."""
    with bucketline.Communicator(gpu_network="tcp", timeout=60) as comm:
        measure = partial(seconds_per_call, comm, warmup=1, finish=partial(finish, device))
        for size in [1 << 16] if tiny else [16 << 20, 64 << 20]:
            bits = torch.randint(-(2**31), 2**31 - 1, (size // 4,), dtype=torch.int32).to(device)
            calls = {
                "ours": partial(comm.all_reduce, bits),
                "nccl": partial(dist.all_reduce, bits, group=stock_group),
                "gloo": partial(dist.all_reduce, bits),
            }
            if device.type != "cuda":
                del calls["nccl"]
            # Sums of equal inputs would gain a zero bit with every call.
            times = {way: measure(call, prepare=bits.random_) for way, call in calls.items()}
            say(size=size, floor=GBIT and wire_seconds(size, GBIT, 2), **times)
        _lose_rank_1(comm, bits)


def _lose_rank_1(comm, tensor):
    """It leaves without a word, as if it were killed, while rank 0's stream waits for it."""
    comm.barrier()
    if comm.rank == 1:
        time.sleep(0.2)
        dist.send(torch.tensor(time.monotonic(), dtype=torch.float64), 0)
        os._exit(0)
    work = comm.all_reduce(tensor, async_op=True)
    dist.recv(left_at := torch.zeros((), dtype=torch.float64), 1)
    try:
        work.wait()
        comm.barrier()
    except bucketline.PeerError as error:
        finish(tensor.device)
        say(blamed=error.ranks, after=time.monotonic() - left_at.item())
    # NCCL's group could not end in good order now.
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["training", "all-reduce"])
    parser.add_argument("--tiny", action="store_true", help="for a quick run on the stand-in")
    arguments = parser.parse_args()
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    device = gpu_paths.own_gpu()
    dist.init_process_group("gloo")
    if "LINK_GBIT" not in os.environ:
        pretend_hosts((0, 1))
    stock_group = dist.new_group(backend="nccl") if device.type == "cuda" else None
    (training if arguments.work == "training" else all_reduce)(device, stock_group, arguments.tiny)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
