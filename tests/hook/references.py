"""What stale and compressed gradients should be, worked out without the hook."""

import torch
import torch.distributed as dist
from torch import nn

from hook.harness import assert_close, gradients, loss_of, seeded, sgd, weights


def delayed(
    make_model, steps, fill, loss=loss_of, skipped=(), active=None, gain=2.83, make_optimizer=sgd
):
    """The gradients that each step applies, then the weights. Step `fill` applies none.

    `gain` is the correction's, for all parameters or for each.
    """
    model, history, pending = seeded(make_model), [], None
    optimizer = make_optimizer(model)
    true = weights(model)
    offsets = [0] * len(true)
    gains = gain if isinstance(gain, list) else [gain] * len(true)
    for step in range(steps):
        if step in skipped:
            continue
        optimizer.zero_grad()
        ranks = range(dist.get_world_size()) if active is None else active(step)
        (sum(loss(model, step, rank) for rank in ranks) / len(ranks)).backward()
        if step >= fill:
            applied, pending = pending or [None] * len(weights(model)), gradients(model)
            for parameter, gradient in zip(model.parameters(), applied, strict=True):
                parameter.grad = gradient
        history.append(gradients(model))
        if step <= fill or len(ranks) < dist.get_world_size():
            optimizer.step()
            true, offsets = weights(model), [0] * len(true)
            continue
        _set_weights(model, true)
        optimizer.step()
        before, true = true, weights(model)
        offsets = [
            factor * (new - old) - 0.8 * offset
            for factor, new, old, offset in zip(gains, true, before, offsets, strict=True)
        ]
        _set_weights(model, map(torch.add, true, offsets))
    return [*history, weights(model)]


def _set_weights(model, values):
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.detach().copy_(value)


def assert_delayed(actual, expected, fill):
    assert not any(each.any() for each in actual[fill] if each is not None)
    assert_close(actual[:fill] + actual[fill + 1 :], expected[:fill] + expected[fill + 1 :])


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        self.large = nn.Parameter(torch.zeros(700))
        self.small = nn.Parameter(torch.zeros(30))

    def forward(self, large, small):
        return self.large @ large + self.small @ small


def inputs(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.rand(700, generator=generator), torch.rand(30, generator=generator) * 1e-3


def true_gradients():
    ranks = [inputs(rank) for rank in range(dist.get_world_size())]
    return [torch.stack(each).mean(0) for each in zip(*ranks, strict=True)]


def step(ddp, scale=1.0, large_factor=1.0):
    ddp.zero_grad()
    large, small = (each.to(ddp.device) for each in inputs(dist.get_rank()))
    (ddp(large * large_factor, small) * scale).backward()
    return [each.cpu() / scale for each in gradients(ddp)]


def error(actual):
    """The largest error, with each parameter's as a share of that parameter's range."""
    pairs = zip(actual, true_gradients(), (1, 1e-3), strict=True)
    return max(((ours - true).abs().max() / size).item() for ours, true, size in pairs)
