"""The models behind bench/traces. Each function returns a model, and a way to get its loss.

python -m bench.workloads.trace_models FOLDER    # records them all, on one thread
"""

import argparse
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, relu

import bucketline

Recordable = tuple[nn.Module, Callable[[], torch.Tensor]]


def transformer() -> Recordable:
    """A language model: equal blocks, and an embedding whose gradient comes last."""
    words, width = 8192, 256
    blocks = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(6)
    )
    model = _in_turn(
        embedding=nn.Embedding(words, width),
        blocks=nn.Sequential(*blocks),
        norm=nn.LayerNorm(width),
        output=nn.Linear(width, words),
    )
    tokens = torch.randint(words, (2, 129))
    return model, lambda: cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def resnet() -> Recordable:
    """ResNet-18 for 32 by 32 pictures: most of the bytes come first, most of the time last."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = _in_turn(
        stem=_convolution(3, 64, 3, 1),
        blocks=nn.Sequential(*(_Residual(*pair) for pair in pairwise(widths))),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        output=nn.Linear(512, 10),
    )
    pictures, labels = torch.randn(4, 3, 32, 32), torch.randint(10, (4,))
    return model, lambda: cross_entropy(model(pictures), labels)


def lstm() -> Recordable:
    """A recurrent language model: a few large gradients."""
    words, width = 4096, 512
    embedding, output = nn.Embedding(words, width), nn.Linear(width, words)
    recurrent = nn.ModuleList(nn.LSTM(width, width) for _ in range(3))
    model = nn.ModuleDict({"embedding": embedding, "recurrent": recurrent, "output": output})
    tokens = torch.randint(words, (36, 12))

    def loss() -> torch.Tensor:
        state = embedding(tokens[:-1])
        for layer in recurrent:
            state, _ = layer(state)
        return cross_entropy(output(state).flatten(0, 1), tokens[1:].flatten())

    return model, loss


def _in_turn(**modules: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(modules))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return _in_turn(convolution=convolution, norm=nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return relu(self.second(relu(self.first(x))) + self.shortcut(x))


def _record(make: Callable[[], Recordable], folder: Path) -> None:
    model, loss = make()
    bucketline.record_trace(model, lambda: loss().backward(), folder / f"{make.__name__}.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description="Records the traces of bench's models.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    for make in (transformer, resnet, lstm):
        _record(make, folder)


if __name__ == "__main__":
    main()
