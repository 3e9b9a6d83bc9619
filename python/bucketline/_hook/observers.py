"""Tells a hook about its DDP module's forward passes, and when its weights are saved."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.ddp.discovery import uncompiled
from bucketline._hook.hook import Hook


def watch_forward(ddp: DistributedDataParallel, hook: Hook) -> list[RemovableHandle]:
    handles = [
        ddp.register_forward_pre_hook(_ModuleHook(hook, Hook.begin_forward)),
        ddp.register_forward_hook(_OutputHook(hook, Hook.end_forward)),
    ]
    if hook.context.gpu.is_open:
        # Whoever saves the weights asks for this first, whatever the framework.
        observer = _ModuleHook(hook, Hook.confirm_weights)
        handles.append(uncompiled(ddp.module).register_state_dict_pre_hook(observer))
    return handles


class _ModuleHook:
    def __init__(self, hook: Hook, method: Callable[..., None]) -> None:
        self._hook, self._method = weakref.ref(hook), method

    @never_compiled
    def __call__(self, *_: object) -> None:
        if (hook := self._hook()) is not None:
            self._method(hook)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved module gets a hook that does nothing, and that names no private class.
        return getattr, (contextlib.nullcontext(), "__exit__")


class _OutputHook(_ModuleHook):
    @never_compiled
    def __call__(self, *arguments: object) -> None:
        if (hook := self._hook()) is not None:
            self._method(hook, arguments[-1])
