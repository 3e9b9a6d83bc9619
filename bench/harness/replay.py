"""A model that stands in for a GPU: each layer sleeps for its recorded time.

Its gradients have the recorded sizes but are not computed. They stay in DDP's buckets from step to
step, so wrap it with `gradient_as_bucket_view=True`. Each step writes a mark into every gradient,
by which `check` tells that the right step's average arrived.
"""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bucketline._planning.formats.trace_file import Layer

_MARKS = 4


class Replay(nn.Module):
    """Time spent between two layers, in DDP or in a hook, is never made up for.

    Two errors of the stand-in are taken off later sleeps: `layer_overhead`, autograd's own time for
    a layer, and the time by which a sleep itself overran.
    """

    def __init__(self, layers: Sequence[Layer], rank: int, layer_overhead: float = 0.0) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(-(-layer.bytes // 4)) for layer in layers)
        for weight in self.weights:
            weight.requires_grad_(weight.numel() > 0)
            weight.grad = torch.ones_like(weight)
        self._layers = list(zip(layers, self.weights, strict=True))
        self._rank, self._layer_overhead = rank, layer_overhead
        self._updated = next(weight for weight in self.weights if weight.numel()).detach()[:1]
        self._step = 0
        self._overrun = 0.0

    @classmethod
    def calibrated(cls, layers: Sequence[Layer], rank: int) -> "Replay":
        return cls(layers, rank, _layer_overhead(tuple(layer.backward for layer in layers)))

    def step(self, wrapped: nn.Module) -> float:
        """Runs one step through the DDP module around it, and returns how long that took."""
        start = time.perf_counter()
        wrapped(torch.zeros((), requires_grad=True)).backward()
        return time.perf_counter() - start

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        end = time.perf_counter() + sum(layer.forward for layer, _ in self._layers)
        self._step, self._overrun = self._step + 1, 0.0
        # This stands for the optimizer, by whose update the hook tells one step from the next.
        self._updated.add_(1)
        for index, (_, weight) in enumerate(self._layers):
            x = _Layer.apply(x, weight, self, index)
        self._sleep_until(end)
        return x

    def backward_of(self, index: int) -> None:
        layer, weight = self._layers[index]
        end = time.perf_counter() + layer.backward - self._layer_overhead - self._overrun
        if weight.numel():
            weight.grad.numpy()[0] = _mark(self._step, self._rank)
        self._sleep_until(end)

    def check(self, staleness: int = 0, is_compressed: bool = False) -> None:
        """Raises RuntimeError unless every gradient holds the ranks' average mark."""
        step, tolerance = self._step - staleness, 0.1 if is_compressed else 1e-5
        expected = statistics.mean(_mark(step, rank) for rank in range(dist.get_world_size()))
        for layer, weight in self._layers:
            if weight.numel() and not abs(weight.grad[0].item() - expected) <= tolerance:
                found = weight.grad[0].item()
                raise RuntimeError(f"the gradient of {layer.name} is {found}, not {expected}")

    def _sleep_until(self, end: float) -> None:
        if (left := end - time.perf_counter()) > 0:
            time.sleep(left)
        self._overrun = time.perf_counter() - end


@functools.cache
def _layer_overhead(backward_times: tuple[float, ...]) -> float:
    """By how much a layer overruns without DDP. The least seen, so that no replay runs short."""
    model = Replay([Layer("layer", 0.0, seconds, 4) for seconds in backward_times], rank=0)
    passes = []
    for _ in range(3):
        loss = model(torch.zeros((), requires_grad=True))
        start = time.perf_counter()
        loss.backward()
        passes.append(time.perf_counter() - start)
    return max(0.0, (min(passes) - sum(backward_times)) / len(backward_times))


def _mark(step: int, rank: int) -> float:
    return 1 + (step % _MARKS) / 2 + (rank % _MARKS) / 4


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor, model: Replay, index: int
    ) -> torch.Tensor:
        context.model, context.index = model, index
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        context.model.backward_of(context.index)
        # With no new gradient for the weight, autograd leaves the old one and still tells DDP.
        return gradient, None, None, None
