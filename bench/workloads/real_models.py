"""Models that really compute, so that communication has no core to itself."""

import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn


def check_replicas(model: nn.Module) -> None:
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    if not torch.equal(own, first):
        raise RuntimeError("the replicas differ")


class _Regression(nn.Sequential):
    def __init__(self, layers: Iterable[nn.Module], rank: int, shape: tuple[int, ...]) -> None:
        torch.manual_seed(0)
        super().__init__(*layers)
        torch.manual_seed(1 + rank)
        self._batch, self._target = torch.randn(2, *shape)
        self._optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)

    def step(self, wrapped: nn.Module) -> float:
        start = time.perf_counter()
        self._optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(self._batch), self._target).backward()
        self._optimizer.step()
        return time.perf_counter() - start

    def check(self, staleness: int, is_compressed: bool) -> None:
        check_replicas(self)


class Transformer(_Regression):
    """Each layer has 12 parameters."""

    def __init__(self, rank: int, width: int, layers: int) -> None:
        options = {"dim_feedforward": 3 * width, "dropout": 0, "batch_first": True}
        blocks = (nn.TransformerEncoderLayer(width, 8, **options) for _ in range(layers))
        super().__init__(blocks, rank, (2, 16, width))


class Perceptron(_Regression):
    def __init__(self, rank: int, width: int, batch: int) -> None:
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8))
        super().__init__(layers, rank, (batch, width))
