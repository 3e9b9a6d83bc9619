"""Run by test_real_clusters.py on two hosts. Each starts torchrun, which starts this file again.

The second host loses its link and all its processes in the middle of training, and then returns.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

LOST_AT, STEPS = 3, 6


def be_a_host(folder):
    from bench.harness.cluster import set_own_port

    number, first = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    address = f"{first.rpartition('.')[0]}.{number + 1}"
    # The namespaces have no names by which torchrun could tell its hosts apart.
    flags = f"""--nnodes=2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint={first}:29400
        --local-addr={address} --rdzv-conf=is_host={number == 0},keep_alive_interval=3"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags.split(), __file__, folder]
    if number == 1:
        lost = subprocess.run(torchrun, env={**os.environ, "IS_DOOMED": "1"})
        assert lost.returncode == -signal.SIGKILL
        set_own_port(is_connected=True)
    subprocess.run(torchrun, check=True)


def train(folder):
    import torch
    import torch.distributed as dist

    import bucketline
    from bench.harness.cluster import set_own_port

    dist.init_process_group("gloo")
    model, checkpoint = torch.nn.Linear(1, 1, bias=False), folder / "checkpoint"
    first, weight = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(1, 1))
    model.load_state_dict({"weight": weight})
    ddp, optimizer = bucketline.wrap(model), torch.optim.SGD(model.parameters(), lr=1)
    for step in range(first, STEPS):
        if step == LOST_AT and "IS_DOOMED" in os.environ:
            os.environ["GROUP_RANK"] = "1"
            set_own_port(is_connected=False)
            for process in (os.getppid(), os.getpid()):
                os.kill(process, signal.SIGKILL)
        optimizer.zero_grad()
        ddp(torch.tensor([2.0 * dist.get_rank()])).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            torch.save((step + 1, model.weight.detach()), checkpoint)
        dist.barrier()
    print(f"resumed at step {first}, and ended with {model.weight.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    (train if "TORCHELASTIC_RUN_ID" in os.environ else be_a_host)(Path(sys.argv[1]))
