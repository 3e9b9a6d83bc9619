"""Unlocks parameters before compiled code gets them, whose guards would make it compile again."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from bucketline._hook.ddp.compiler import CompilerWatch, call_before, is_compiled, is_under_compiler
from bucketline._hook.delivery.deferred.locks import use

# If compiling starts so often outside the known blocks, the locks are probably the cause.
_MOST_COMPILATIONS = 3


class CompiledParts:
    def __init__(self, ddp: torch.nn.Module, unlock_all: Callable[[], bool]) -> None:
        """`unlock_all` returns whether anything was locked."""
        self._unlock_all = unlock_all
        self._block_hooks = contextlib.ExitStack()
        self._watch = CompilerWatch(self._before_compiling)
        self._root = ddp.register_forward_pre_hook(_Hook(self._before_model))
        self._compilations = 0
        self._is_outdated, self._is_whole, self._has_entered_block = True, False, False

    @property
    def need_all_at_once(self) -> bool:
        return self._is_whole or self._compilations >= _MOST_COMPILATIONS

    def before_locking(self) -> None:
        self._has_entered_block = False
        self._watch.renew()

    def remove(self) -> None:
        self._watch.remove()
        self._root.remove()
        self._block_hooks.close()

    def _before_compiling(self) -> None:
        self._is_outdated = True
        self._compilations += self._unlock_all() and not self._has_entered_block

    def _before_model(self, ddp: torch.nn.Module, is_in_compiled_code: bool) -> None:
        model = ddp.get_submodule("module")
        if self._is_outdated:
            self._find_blocks(model)
        if torch.is_grad_enabled():
            self._is_whole = is_in_compiled_code or is_compiled(model)
        if is_in_compiled_code:
            self._unlock_all()

    def _before_block(self, block: torch.nn.Module, _: bool) -> None:
        self._has_entered_block = True
        for parameter in block.parameters():
            use(parameter)

    def _find_blocks(self, model: torch.nn.Module) -> None:
        self._is_outdated, todo = False, [model]
        self._block_hooks.close()
        while todo:
            if is_compiled(module := todo.pop()):
                self._block_hooks.callback(call_before(module, _Hook(self._before_block)))
            else:
                todo += module.children()


class _Hook:
    def __init__(self, method: Callable[[torch.nn.Module, bool], None]) -> None:
        self._method = torch.compiler.disable(method)

    def __call__(self, module: torch.nn.Module, _: object) -> None:
        self._method(module, is_under_compiler())

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved module gets a hook that does nothing, and that names no private class.
        return getattr, (contextlib.nullcontext(), "__exit__")
