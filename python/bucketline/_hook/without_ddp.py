"""What `attach` and `state_of` make of something that is not a DDP module."""

import os
import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook.ddp.discovery import uncompiled
from bucketline._hook.state import HookState

# States by plain module: idle ones, and those whose DDP module a framework may drop.
STATES: weakref.WeakKeyDictionary[torch.nn.Module, HookState] = weakref.WeakKeyDictionary()

NOT_FOR_FSDP = (
    "The hook is for DDP, and cannot serve a model that FSDP has sharded. Use one or the other"
)


def is_sharded(given: object) -> bool:
    """By the classes' names, since importing FSDP takes long."""
    parts = given.modules() if isinstance(given, torch.nn.Module) else ()
    names = {cls.__name__ for part in parts for cls in type(part).__mro__}
    return not names.isdisjoint({"FullyShardedDataParallel", "FSDPModule"})


def plain_module(given: object) -> torch.nn.Module | None:
    module = uncompiled(given)
    is_plain = isinstance(module, torch.nn.Module) and not isinstance(
        module, DistributedDataParallel
    )
    return module if is_plain else None


def is_only_process() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() == 1
    return os.environ.get("WORLD_SIZE", "1") == "1"


def is_from_accelerate(given: object) -> bool:
    return bool(getattr(given, "_is_accelerate_prepared", False))


def explain(given: object, function: str) -> str:
    fault = f"{function} takes a DistributedDataParallel module; got {type(given).__name__}"
    return f"{fault}. {_cure(given, function)}"


def _cure(given: object, function: str) -> str:
    if is_sharded(given):
        return NOT_FOR_FSDP
    for name, part in given.named_modules() if isinstance(given, torch.nn.Module) else ():
        if isinstance(part, DistributedDataParallel):
            return f"Pass its submodule {name}"
    if hasattr(given, "model_wrapped"):
        return "For a Trainer use the state from bucketline.integrations.transformers.attach"
    if is_from_accelerate(given):
        return "Accelerate made none: on CPUs pass cpu=True, and leave out FSDP and DeepSpeed"
    return (
        "For a plain module use bucketline.wrap(module) once the process group exists. "
        f"Where a framework makes DDP, call {function} after it has"
    )
