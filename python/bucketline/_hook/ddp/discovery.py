"""Finds the DDP module that calls a hook, and the hooks that a module calls."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def registered_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in getattr(ddp, "_comm_hooks", ())]


def calls_a_hook(ddp: DistributedDataParallel) -> bool:
    """False for a copy, which lists its original's hooks but calls none. Not for use in a hook."""
    return hasattr(ddp, "reducer") and bool(ddp._get_ddp_logging_data().get("comm_hook"))


def find_ddp(parameters: Sequence[torch.Tensor], state: object = None) -> DistributedDataParallel:
    """The DDP module with a comm hook around `parameters`, by preference the one with `state`.

    `register_comm_hook` tells a hook nothing about its module, yet the process group, the join
    mode and the number of parameters all decide what the right result is.
    """
    wanted = set(map(id, parameters))
    found = [
        ddp
        for ddp in _all_ddp_modules()
        if registered_states(ddp) and wanted <= set(map(id, ddp.module.parameters()))
    ]
    if not found:
        raise RuntimeError(
            "comm_hook was called by something other than DistributedDataParallel; "
            "use bucketline.attach(ddp)"
        )
    return max(found, key=lambda ddp: any(each is state for each in registered_states(ddp)))


def _all_ddp_modules() -> list[DistributedDataParallel]:
    classes = set(_with_subclasses(DistributedDataParallel))

    def search() -> list[DistributedDataParallel]:
        return [each for each in gc.get_referrers(*classes) if type(each) in classes]

    if found := search():
        return found
    # The collector does not list what gc.freeze() has set aside.
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    found = search()
    if was_frozen:
        gc.freeze()
    return found


def _with_subclasses(cls: type[object]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)
