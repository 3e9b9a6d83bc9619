"""Runs the user's step once, and notes when each parameter is used and its gradient is ready."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode

from bucketline._comm.packing import packed_bytes
from bucketline._hook.record.clock import Clock, Mark, clock_for

_Value = TypeVar("_Value")


class Timing(NamedTuple):
    """Of one step, in seconds from its start."""

    end: float
    update: float  # how long the optimizers' steps took
    ready: dict[str, float]  # each gradient, by name
    # Only a watched step has these two.
    backward_start: float = 0.0
    first_uses: Mapping[str, float] = {}


class Runner:
    def __init__(self, model: nn.Module, step: Callable[[], object], device: torch.device) -> None:
        self._model, self._step, self._clock = model, step, clock_for(device)
        self._buckets: dict[str, torch.Tensor] = {}

    def timed(self) -> Timing:
        return self._time(contextlib.nullcontext())[1]

    def watched(self) -> Timing:
        """Its forward pass is slower than usual, since it is watched operation by operation."""
        watcher = _Watcher(self._clock, self._trained())
        # The compiler would compile the model again, with the watcher in it.
        is_compiled = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
            since_start, timing = self._time(watcher)
        if (passes := len(watcher.backward_starts)) != 1:
            raise ValueError(
                f"step() must call loss.backward() once; it did so {passes} times. For "
                "accumulation, record one batch and pass --accumulate to simulate"
                if passes
                else "step() must call loss.backward(), and did not"
            )
        return timing._replace(
            backward_start=since_start(watcher.backward_starts[0]),
            first_uses={name: since_start(mark) for name, mark in watcher.first_uses.items()},
        )

    def sizes(self) -> dict[str, tuple[int, int | None]]:
        """Each gradient's bytes and packed bytes, as DDP would send it: before any clipping."""
        self._model.zero_grad()
        with self._at_each_gradient(_sizes_of) as sizes:
            self._step()
        if not sizes:
            raise ValueError("step() gave no parameter of the model a gradient")
        return sizes

    def _time(
        self, watcher: contextlib.AbstractContextManager[object]
    ) -> tuple[Callable[[Mark], float], Timing]:
        """It also makes DDP's copies of each gradient, into a bucket and back."""
        clock = self._clock
        updates: list[Mark] = []
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []

        def note_update(*_: object) -> None:
            updates.append(clock.now())

        def copy_and_mark(name: str, gradient: torch.Tensor) -> Mark:
            if not gradient.is_sparse:
                if name not in self._buckets:
                    self._buckets[name] = torch.empty_like(gradient)
                copies.append((gradient.detach(), self._buckets[name].copy_(gradient.detach())))
            return clock.now()

        self._model.zero_grad()
        with (
            self._at_each_gradient(copy_and_mark) as ready,
            optimizers.register_optimizer_step_pre_hook(note_update),
            optimizers.register_optimizer_step_post_hook(note_update),
            watcher,
        ):
            since_start = functools.partial(clock.seconds, clock.now())
            self._step()
        for gradient, bucket in copies:
            gradient.copy_(bucket)
        return since_start, Timing(
            since_start(clock.now()),
            clock.seconds(updates[0], updates[-1]) if updates else 0.0,
            {name: since_start(mark) for name, mark in ready.items()},
        )

    def _trained(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, each) for name, each in self._model.named_parameters() if each.requires_grad]

    @contextlib.contextmanager
    def _at_each_gradient(self, read: Callable[[str, Any], _Value]) -> Iterator[dict[str, _Value]]:
        values: dict[str, _Value] = {}

        def note(name: str, parameter: torch.Tensor) -> None:
            values[name] = read(name, parameter.grad)

        with contextlib.ExitStack() as hooks:
            for name, parameter in self._trained():
                # A lazy module's parameters take no hook until the first pass has made them.
                if not nn.parameter.is_lazy(parameter):
                    hook = functools.partial(note, name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield values


def _sizes_of(_: str, gradient: torch.Tensor) -> tuple[int, int | None]:
    """DDP sends a sparse gradient over its process group, which does not pack it."""
    if gradient.is_sparse:
        return gradient._values().nbytes, None
    return gradient.nbytes, packed_bytes(gradient)


class _Watcher(TorchFunctionMode):
    """Sees a weight that is used without calling its module too, such as a tied one."""

    def __init__(self, clock: Clock, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        super().__init__()
        self._clock = clock
        self._unused = {id(parameter): name for name, parameter in parameters}
        self.first_uses: dict[str, Mark] = {}
        self.backward_starts: list[Mark] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.backward, torch.autograd.backward):
            self.backward_starts.append(self._clock.now())
        used = self._unused.keys() & map(id, _tensors([*args, *kwargs.values()]))
        mark = self._clock.now() if used else None
        result = function(*args, **kwargs)
        # Asking for a shape or a dtype is not a use.
        if used and any(True for _ in _tensors([result])):
            self.first_uses.update({self._unused.pop(key): mark for key in used})
        return result


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
