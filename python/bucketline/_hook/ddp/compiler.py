"""Keeps torch.compile out of the hook, and tells when it starts."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import OptimizedModule

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """For whatever torch calls back: a compiled training step would otherwise trace into it."""
    return cast(_Function, torch.compiler.disable(function))


def is_under_compiler() -> bool:
    """Whether a compiled function has led here, traced or after a graph break."""
    frames = torch._C._dynamo.eval_frame
    return torch.compiler.is_compiling() or frames.get_eval_frame_callback() is not None


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or in its `forward`."""
    return (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or (
            hasattr(module.forward, "_torchdynamo_orig_callable")
            and not hasattr(module.forward, "_torchdynamo_disable")
        )
    )


def call_before(module: torch.nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """Like a forward pre-hook, but outside the module's compiled code. Returns what removes it.

    `module.compile()` compiles the hooks too, and `fullgraph=True` would refuse ours.
    """
    if (compiled := module._compiled_call_impl) is None:
        return module.register_forward_pre_hook(hook).remove

    def hook_then_call(*args: Any, **kwargs: Any) -> Any:
        hook(module, args)
        return compiled(*args, **kwargs)

    def remove() -> None:
        if module._compiled_call_impl is hook_then_call:
            module._compiled_call_impl = compiled

    module._compiled_call_impl = hook_then_call
    return remove


class CompilerWatch:
    """Calls `before_compiling` whenever torch.compile starts on something."""

    def __init__(self, before_compiling: Callable[[], None]) -> None:
        self._before_compiling = before_compiling
        self.renew()

    def renew(self) -> None:
        """`torch.compiler.reset()` drops all callbacks."""
        if self._on_start not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._on_start)

    def remove(self) -> None:
        if self._on_start in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_start)

    def _on_start(self, _: object) -> None:
        self._before_compiling()
