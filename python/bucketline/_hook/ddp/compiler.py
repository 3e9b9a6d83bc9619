"""Keeps torch.compile out of the hook, and tells when it starts."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.callback import callback_handler

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """For whatever torch calls back: a compiled training step would otherwise trace into it."""
    return cast(_Function, torch.compiler.disable(function))


class CompilerWatch:
    """Calls `before_compiling` whenever torch.compile starts on something."""

    def __init__(self, before_compiling: Callable[[], bool]) -> None:
        self._before_compiling = before_compiling
        self.has_interfered = False  # some call has returned true
        self.renew()

    def renew(self) -> None:
        """`torch.compiler.reset()` drops all callbacks."""
        if self._on_start not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._on_start)

    def remove(self) -> None:
        if self._on_start in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_start)

    def _on_start(self, _: object) -> None:
        self.has_interfered |= self._before_compiling()
