"""Puts the hook on a module in one call."""

import inspect
import os
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._ddp import finding
from bucketline._ddp.state import HookState, comm_hook

# Fine enough for any plan, yet biases and norms ride with their neighbours: each bucket costs a
# call into Python.
FINE_BUCKET_CAP_MB = 0.25
# torch.compile cuts the graph at every multiple of DDP's cap, and refuses one below 1 MiB.
_COMPILER_CAP_BYTES = 25 << 20

_HOOK_OPTIONS = frozenset(inspect.signature(HookState).parameters) - {"process_group"}
# Those that `attach` returned for plain modules, on one process.
_IDLE_STATES: weakref.WeakKeyDictionary[torch.nn.Module, HookState] = weakref.WeakKeyDictionary()


def wrap(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """A stock DDP module with fine buckets and the hook. All ranks call this together.

    It takes the options of `HookState` and the keyword arguments of DDP.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wrap takes a torch.nn.Module; got {type(module).__name__}")
    if isinstance(finding.uncompiled(module), DistributedDataParallel):
        raise TypeError("this is a DDP module already; call bucketline.attach(ddp) instead")
    for_hook, for_ddp = split_options(options)
    state = HookState(**for_hook)
    ddp = DistributedDataParallel(module, **for_ddp)
    register(ddp, state)
    return ddp


def attach(ddp: torch.nn.Module, **options: Any) -> HookState:
    """Gives the hook to an existing DDP module, compiled or not. All ranks call this together.

    On one process, where frameworks make no DDP module, a plain one gets a state that stays idle.
    """
    if not (_is_plain_module(ddp) and _is_only_process()):
        return register(_as_ddp(ddp, "attach"), HookState(**options))
    state = _IDLE_STATES[finding.uncompiled(ddp)] = HookState(**options)
    state._stay_idle()
    # Without Accelerate's mark, the process group may just not exist yet.
    if not getattr(ddp, "_is_accelerate_prepared", False):
        warnings.warn(
            f"Bucketline stays idle: this is the only process, and {_not_ddp(ddp, 'attach')}",
            stacklevel=2,
        )
    return state


def state_of(ddp: torch.nn.Module) -> HookState:
    """The state of the hook that this DDP module calls."""
    if _is_plain_module(ddp) and (idle := _IDLE_STATES.get(finding.uncompiled(ddp))):
        return idle
    module = _as_ddp(ddp, "state_of")
    states = [each for each in finding.registered_states(module) if isinstance(each, HookState)]
    if not states:
        raise ValueError("this DDP module lacks Bucketline's hook; call bucketline.attach(ddp)")
    if states[-1]._driver is None and not finding.calls_a_hook(module):
        raise ValueError("a copy of a DDP module calls no comm hook; call bucketline.attach(copy)")
    return states[-1]


def split_options(
    options: Mapping[str, Any], *passed_through: type
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The hook's options, and those for DDP with fine buckets unless they say otherwise.

    The classes that these are `passed_through` on their way to DDP may take some too.
    """
    others = {name: value for name, value in options.items() if name not in _HOOK_OPTIONS}
    takers = (*passed_through, DistributedDataParallel)
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    if unknown := others.keys() - known:
        raise TypeError(
            f"{min(unknown)!r} is neither an argument of "
            f"{' or '.join(taker.__name__ for taker in takers)} nor one of the hook's options: "
            f"{', '.join(sorted(_HOOK_OPTIONS))}"
        )
    cap = others.get("bucket_cap_mb")
    # A cap of no bytes crashes some versions of DDP, and one byte means the same.
    others["bucket_cap_mb"] = FINE_BUCKET_CAP_MB if cap is None else max(cap, 2**-20)
    return {name: options[name] for name in options.keys() & _HOOK_OPTIONS}, others


def register(ddp: DistributedDataParallel, state: HookState) -> HookState:
    """Connects at once, so that whatever is wrong is raised here and not in the first step."""
    if finding.calls_a_hook(ddp):
        raise ValueError("this DDP module has a comm hook already, and DDP allows only one")
    state._connect(ddp)
    ddp.register_comm_hook(state, comm_hook)
    if ddp.bucket_bytes_cap < 1 << 20:
        ddp.bucket_bytes_cap = _COMPILER_CAP_BYTES  # the reducer has its own copy by now
    return state


def _is_plain_module(module: object) -> bool:
    inner = finding.uncompiled(module)
    return isinstance(inner, torch.nn.Module) and not isinstance(inner, DistributedDataParallel)


def _is_only_process() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() == 1
    return os.environ.get("WORLD_SIZE", "1") == "1"


def _as_ddp(module: object, function: str) -> DistributedDataParallel:
    ddp = finding.uncompiled(module)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(_not_ddp(ddp, function))
    return ddp


def _not_ddp(given: object, function: str) -> str:
    parts = given.named_modules() if isinstance(given, torch.nn.Module) else ()
    inside = [name for name, part in parts if isinstance(part, DistributedDataParallel)]
    cure = (
        f"Pass its submodule {inside[0]}"
        if inside
        else "For a plain module use bucketline.wrap(module) once the process group exists. "
        f"Where a framework makes DDP, call {function} after it has"
    )
    return f"{function} takes a DistributedDataParallel module; got {type(given).__name__}. {cure}"
