"""Training on a GPU that is nearly full. Nothing else may use it meanwhile."""

import os

import torch
import torch.distributed as dist
from on_device import gpu_only, run_on
from torch import nn

import bucketline
from hook.harness import assert_same_on_all_ranks, train

_LEFT_FREE = 96 << 20


def _on_a_full_card(device):
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"  # so that only memory keeps lane 1 out
    # 192 MiB of gradients in one group, which is more than the fusion buffer holds.
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12))).to(device)
    inputs = torch.randn(4, 2048, device=device) * dist.get_rank()
    train(model, 1, lambda module, _: module(inputs).sum() * 0)
    ddp = bucketline.wrap(model, plan="single", timeout=60)
    spare = bucketline.Communicator(timeout=60)
    spare.all_reduce(total := torch.ones(8, device=device))

    # Torch's cache has all that training needs, and next to nothing is left beside it.
    torch.empty(4 << 30, dtype=torch.uint8, device=device)
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        free, _ = torch.cuda.mem_get_info()
        _ballast = torch.empty(free - _LEFT_FREE, dtype=torch.uint8, device=device)
    dist.all_reduce(torch.ones(1))

    for _ in range(8):
        ddp.zero_grad()
        ddp(inputs).sum().backward()
    assert_same_on_all_ranks(model[0].weight.grad.cpu())
    spare.all_reduce(total, lane=1)
    assert total.tolist() == [4] * 8
    dist.all_reduce(torch.ones(1))


@gpu_only
def test_nothing_more_has_to_fit_once_the_hook_is_set_up(kind):
    run_on(kind, 2, _on_a_full_card)
