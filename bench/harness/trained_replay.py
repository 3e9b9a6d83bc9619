"""A replay with a whole training loop: real gradients, clipping and an optimizer.

Each layer still sleeps for its recorded time, but uses its parameters only when its turn comes.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from bucketline._planning.formats.trace_file import Layer

_SMALL = 16  # elements of a bias or a norm
_MOST_NORM = 1.0


class _Pace:
    """Sleeps for a layer's time, less the time by which the last sleep overran."""

    def __init__(self) -> None:
        self._overrun = 0.0
        self.overhead = 0.0  # the stand-in's own time between two layers, which it also takes off

    def sleep(self, start: float, seconds: float) -> None:
        end = start + seconds - self.overhead - self._overrun
        if (left := end - time.perf_counter()) > 0:
            time.sleep(left)
        self._overrun = time.perf_counter() - end


class _Layer(nn.Module):
    def __init__(self, layer: Layer, tensors: int, gradient: float, paces: Sequence[_Pace]) -> None:
        super().__init__()
        self.layer, self.gradient = layer, gradient
        self.forward_pace, self.backward_pace = paces
        elements = -(-layer.bytes // 4)
        small = [min(_SMALL, max(1, elements // tensors))] * (tensors - 1)
        sizes = [max(1, elements - sum(small)), *small] if elements else []
        self.names = [f"weight{number}" for number in range(len(sizes))]
        for name, size in zip(self.names, sizes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.zeros(size)))

    def forward(self, x: torch.Tensor) -> Any:
        return _Sleep.apply(x, self, *(getattr(self, name) for name in self.names))


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, own: _Layer, *weights: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        context.own, context.shapes = own, [weight.shape for weight in weights]
        x = x.clone()
        own.forward_pace.sleep(start, own.layer.forward)
        return x

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        start, own = time.perf_counter(), context.own
        gradients = [torch.full(shape, own.gradient) for shape in context.shapes]
        own.backward_pace.sleep(start, own.layer.backward)
        return gradient, None, *gradients


class TrainedReplay(nn.Sequential):
    """Each layer has a weight and a bias, or more biases if that makes too few `parameters`."""

    def __init__(self, layers: Sequence[Layer], rank: int, parameters: int) -> None:
        paces, count = (_Pace(), _Pace()), len(layers)
        tensors = [max(2, (parameters + index) // count) for index in range(count)]
        super().__init__(*map(_Layer, layers, tensors, [1.0 + rank] * count, [paces] * count))
        self._optimizer = _optimizer(list(self.parameters()))
        self._steps = 0
        # The least seen without DDP, so that no replay runs short.
        overruns = zip(*(self._overruns(layers) for _ in range(3)), strict=True)
        for pace, seen in zip(paces, list(overruns), strict=True):
            pace.overhead = max(0.0, min(seen) / count)

    def _overruns(self, layers: Sequence[Layer]) -> tuple[float, float]:
        start = time.perf_counter()
        loss = self(torch.zeros((), requires_grad=True))
        middle = time.perf_counter()
        loss.backward()
        end = time.perf_counter()
        self.zero_grad()
        return (
            middle - start - sum(layer.forward for layer in layers),
            end - middle - sum(layer.backward for layer in layers),
        )

    def step(self, wrapped: nn.Module) -> float:
        """Trains for one step through the DDP module around it, and returns how long that took."""
        start = time.perf_counter()
        wrapped(torch.zeros((), requires_grad=True)).backward()
        nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], _MOST_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._steps += 1
        return time.perf_counter() - start

    def check(self, staleness: int = 0, is_compressed: bool = False) -> None:
        """Raises RuntimeError unless each step gave every element the same clipped gradient."""
        weights = torch.cat([each.detach() for each in self.parameters()])
        expected = torch.zeros(())
        optimizer = _optimizer([expected])
        for _ in range(self._steps):
            expected.grad = torch.tensor(_MOST_NORM / len(weights) ** 0.5)
            optimizer.step()
        if not torch.allclose(weights, expected, rtol=0.01, atol=0):
            raise RuntimeError(f"the weights are {weights.aminmax()}, not {expected}")


def _optimizer(parameters: list[Any]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=1e-4)
