"""Records a model's layer trace in one process, for `bucketline simulate`."""

import contextlib
import copy
import errno
import itertools
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from bucketline import _text
from bucketline._comm.rendezvous import machine
from bucketline._planning.formats.trace_file import UPDATE, Layer, save_layers
from bucketline._tracing.passes import Runner, Timing

_TIMED = 5
_WATCHED = 3
_OUTSIDE_LAYERS = "(before and after the layers)"


def record_trace(
    model: nn.Module, step: Callable[[], object], path: str | os.PathLike[str]
) -> None:
    """Writes when each parameter of `model` is used and its gradient is ready, as a CSV file.

    `step()` runs one forward pass, one backward pass and the optimizer's step, and is called ten
    times. Its gradients also tell what lossless coding would save. The weights, the gradients, the
    buffers, the optimizer and torch's random state are left as they were.
    """
    _check(model, step, Path(path))
    device = _device_of(model)
    with _restored(model, device), _optimizers_restored():
        runner = Runner(model, step, device)
        runner.watched()  # a warm-up, as is the next
        sizes = runner.sizes()
        timed = [runner.timed() for _ in range(_TIMED)]
        watched = [runner.watched() for _ in range(_WATCHED)]
        layers = _layers(model, timed, watched, sizes)
    save_layers(layers, _described(device), path)


def _check(model: object, step: object, path: Path) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not callable(step):
        raise TypeError(
            f"step must be a function that runs forward and backward; got {type(step).__name__}"
        )
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ValueError("record the model before wrapping it in DDP, whose waits are not compute")
    if path.is_dir() or not path.parent.is_dir():
        code = errno.EISDIR if path.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))


def _device_of(model: nn.Module) -> torch.device:
    devices = {each.device for each in model.parameters() if each.requires_grad}
    if not devices:
        raise ValueError("no parameter of the model requires a gradient, so nothing would be sent")
    if len(devices) > 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the parameters must be on the CPU or on one CUDA device; got {found}")
    return devices.pop()


@contextlib.contextmanager
def _restored(model: nn.Module, device: torch.device) -> Iterator[None]:
    gradients = [(each, each.grad) for each in model.parameters()]
    buffers = [
        (each, each.detach().to("cpu", copy=True))
        for each in model.buffers()
        if each.layout == torch.strided and not nn.parameter.is_lazy(each)
    ]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for buffer, saved in buffers:
            if buffer.shape == saved.shape and not torch.equal(buffer.cpu(), saved):
                buffer.detach().copy_(saved)


@contextlib.contextmanager
def _optimizers_restored() -> Iterator[None]:
    """Undoes the steps of any optimizer, on its state and on its parameters."""
    saved: dict[torch.optim.Optimizer, tuple[dict[str, Any], list[Any]]] = {}

    def save(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in saved:
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            weights = [(each, each.detach().to("cpu", copy=True)) for each in parameters]
            saved[optimizer] = copy.deepcopy(optimizer.state_dict()), weights

    try:
        with optimizers.register_optimizer_step_pre_hook(save):
            yield
    finally:
        for optimizer, (state, weights) in reversed(saved.items()):
            optimizer.load_state_dict(state)
            for parameter, weight in weights:
                parameter.detach().copy_(weight)


def _layers(
    model: nn.Module,
    timed: Sequence[Timing],
    watched: Sequence[Timing],
    sizes: dict[str, tuple[int, int | None]],
) -> list[Layer]:
    """One for each parameter. Their gradients become ready from the last to the first."""
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    forward = _forward_time(timed, watched)
    # DDP sends an unused parameter's gradient too, and has it when backward begins.
    ready = {
        name: max(0.0, (_median(name, [each.ready for each in timed]) or 0.0) - forward)
        for name in parameters
    }
    names = sorted(parameters, key=lambda name: -ready[name])
    backward = max(statistics.median(each.end for each in timed) - forward, ready[names[0]])

    # A trace has one order for both passes. Where they differ, a use is moved earlier, never later.
    shares, first_uses = [0.0], [*map(_first_uses_as_shares, watched)]
    for name in names:
        share = _median(name, first_uses)
        shares.append(share if share is not None else shares[-1] if ready[name] else 1.0)
    starts = list(itertools.accumulate(reversed([*shares, 1.0]), min))[::-1]
    forwards = [(end - start) * forward for start, end in itertools.pairwise(starts)]
    moments = [backward, *map(ready.__getitem__, names), 0.0]
    backwards = [end - start for end, start in itertools.pairwise(moments)]

    update = min(backwards[0], statistics.median(each.update for each in timed))
    layers = [Layer(UPDATE, 0.0, update, 0)] if update else []
    layers.append(Layer(_OUTSIDE_LAYERS, forwards[0], backwards[0] - update, 0))
    for name, *seconds in zip(names, forwards[1:], backwards[1:], strict=True):
        size, packed = sizes.get(name, (parameters[name].nbytes, 0))  # if unused, it is all zeros
        dtype = str(parameters[name].dtype).removeprefix("torch.")
        layers.append(Layer(name, seconds[0], seconds[1], size, dtype, packed))
    return layers


def _forward_time(timed: Sequence[Timing], watched: Sequence[Timing]) -> float:
    """Only a watched step shows where backward starts, so that is placed by the gradients.

    It starts as long before the first gradient in a timed step. But a compiled graph gives all its
    gradients at the end, so forward gets no larger a share of the time to the last one.
    """
    timed, watched = ([each for each in steps if each.ready] for steps in (timed, watched))
    if not (timed and watched):
        raise ValueError("most calls of step() gave no parameter of the model a gradient")
    first, last = (statistics.median(end(s.ready.values()) for s in timed) for end in (min, max))
    lead = statistics.median(min(s.ready.values()) - s.backward_start for s in watched)
    share = statistics.median(s.backward_start / max(1e-9, *s.ready.values()) for s in watched)
    return max(0.0, min(first - lead, share * last))


def _first_uses_as_shares(step: Timing) -> dict[str, float]:
    forward = max(step.backward_start, 1e-9)
    return {name: min(1.0, seconds / forward) for name, seconds in step.first_uses.items()}


def _median(name: str, passes: Sequence[dict[str, float]]) -> float | None:
    seen = [each[name] for each in passes if name in each]
    return statistics.median(seen) if seen else None


def _described(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    processor = re.search(r"^model name\s*: (.+)", machine.read("/proc/cpuinfo"), re.MULTILINE)
    threads = _text.count(torch.get_num_threads(), "thread")
    return f"cpu ({threads} of {processor[1]})" if processor else f"cpu ({threads})"
