"""A transformer that really computes, so that communication has no core to itself."""

import time

import torch
import torch.distributed as dist
from torch import nn


class Transformer(nn.Sequential):
    """Each layer has 12 parameters."""

    def __init__(self, rank: int, width: int, layers: int) -> None:
        torch.manual_seed(0)
        options = {"dim_feedforward": 3 * width, "dropout": 0, "batch_first": True}
        super().__init__(*(nn.TransformerEncoderLayer(width, 8, **options) for _ in range(layers)))
        torch.manual_seed(1 + rank)
        self._batch, self._target = torch.randn(2, 2, 16, width)
        self._optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)

    def step(self, wrapped: nn.Module) -> float:
        start = time.perf_counter()
        self._optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(self._batch), self._target).backward()
        self._optimizer.step()
        return time.perf_counter() - start

    def check(self, staleness: int, is_compressed: bool) -> None:
        own = nn.utils.parameters_to_vector(self.parameters()).detach()
        first = own.clone()
        dist.broadcast(first, 0)
        if not torch.equal(own, first):
            raise RuntimeError("the replicas differ")
