"""Finds the DDP module that calls a hook, and the hooks that a module calls."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.ddp.compiler import never_compiled


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def registered_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in getattr(ddp, "_comm_hooks", ())]


def calls_a_hook(ddp: DistributedDataParallel) -> bool:
    """False for a copy, which lists its original's hooks but calls none. Not for use in a hook."""
    return hasattr(ddp, "reducer") and bool(ddp._get_ddp_logging_data().get("comm_hook"))


class DdpFinder:
    """`register_comm_hook` tells a state nothing about its module, so this watches forward passes.

    Its global forward hook costs every module a call, so it comes off once the module is found.
    """

    def __init__(self, state: object) -> None:
        self._state = weakref.ref(state)
        self._seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._remove_hook: Callable[[], object] | None = None

    def start(self) -> None:
        if self._remove_hook is None:
            own, seen = weakref.proxy(self), self._seen

            def before_forward(module: torch.nn.Module, _: object) -> None:
                if isinstance(module, DistributedDataParallel):
                    own._note(module)
                elif not torch.compiler.is_compiling():  # where it would break the graph
                    # `ddp.forward(...)` runs no hooks of its own, but calls the module inside.
                    ddp = DistributedDataParallel._get_active_ddp_module()
                    if ddp is not None and ddp not in seen:
                        own._note(ddp)

            handle = register_module_forward_pre_hook(before_forward)
            self._remove_hook = weakref.finalize(self, handle.remove)

    def stop(self) -> None:
        remove_hook, self._remove_hook = self._remove_hook, None
        if remove_hook is not None:
            remove_hook()

    def find(self, parameters: Sequence[torch.Tensor]) -> DistributedDataParallel | None:
        """The module around `parameters`. If none has been called yet, it goes on watching."""
        wanted = set(map(id, parameters))
        hooked = filter(registered_states, self._seen)
        found = [ddp for ddp in hooked if wanted <= set(map(id, ddp.module.parameters()))]
        if not found:
            self.start()
            return None
        self.stop()
        return max(found, key=self._has_the_state)

    @never_compiled
    def _note(self, ddp: DistributedDataParallel) -> None:
        self._seen.add(ddp)
        if self._has_the_state(ddp):
            self.stop()

    def _has_the_state(self, ddp: DistributedDataParallel) -> bool:
        """A hook around ours may have registered a state of its own."""
        return any(each is self._state() for each in registered_states(ddp))
