"""Puts the hook on a module in one call."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from bucketline import _streams
from bucketline._hook import without_ddp
from bucketline._hook.ddp import discovery
from bucketline._hook.state import HookState, comm_hook

# Fine enough for any plan, yet biases and norms ride with their neighbours: each bucket costs a
# call into Python.
FINE_BUCKET_CAP_MB = 0.25
# torch.compile cuts the graph at every multiple of DDP's cap, and refuses one below 1 MiB.
_COMPILER_CAP_BYTES = 25 << 20

_HOOK_OPTIONS = frozenset(inspect.signature(HookState).parameters) - {"process_group"}
_LISTED_OPTIONS = ", ".join(sorted(_HOOK_OPTIONS))


def wrap(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """A stock DDP module with the hook, and buckets that suit it. All ranks call this together.

    It takes the options of `HookState` and the keyword arguments of DDP.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wrap takes a torch.nn.Module; got {type(module).__name__}")
    if isinstance(discovery.uncompiled(module), DistributedDataParallel):
        raise TypeError("this is a DDP module already; call bucketline.attach(ddp) instead")
    if without_ddp.is_sharded(module):
        raise TypeError(without_ddp.NOT_FOR_FSDP)
    for_hook, for_ddp = split_options(options)
    state = HookState(**for_hook)
    device = next((each.device for each in module.parameters()), torch.device("cpu"))
    for_ddp.setdefault("bucket_cap_mb", bucket_cap_mb(state, device))
    ddp = DistributedDataParallel(module, **for_ddp)
    register(ddp, state)
    return ddp


def attach(ddp: object, **options: Any) -> HookState:
    """Gives the hook to an existing DDP module, compiled or not. All ranks call this together.

    On one process, where frameworks make no DDP module, a plain one gets a state that stays idle.
    """
    state, plain = new_state(options), without_ddp.plain_module(ddp)
    if plain is None or not without_ddp.is_only_process():
        return register(_as_ddp(ddp, "attach"), state)
    without_ddp.STATES[plain] = state
    state._stay_idle()
    # Without Accelerate's mark, the process group may just not exist yet.
    if not without_ddp.is_from_accelerate(ddp):
        advice = without_ddp.explain(ddp, "attach")
        warnings.warn(f"Bucketline stays idle in a job of one process. {advice}", stacklevel=2)
    return state


def state_of(ddp: object) -> HookState:
    """The state of the hook that this DDP module calls."""
    if (plain := without_ddp.plain_module(ddp)) is not None and plain in without_ddp.STATES:
        return without_ddp.STATES[plain]
    module = _as_ddp(ddp, "state_of")
    states = [each for each in discovery.registered_states(module) if isinstance(each, HookState)]
    if not states:
        raise ValueError("this DDP module lacks Bucketline's hook; call bucketline.attach(ddp)")
    if states[-1]._hook is None and not discovery.calls_a_hook(module):
        raise ValueError("a copy of a DDP module calls no comm hook; call bucketline.attach(copy)")
    return states[-1]


def new_state(options: Mapping[str, Any]) -> HookState:
    """The state for a DDP module that a framework or the user makes."""
    if unknown := options.keys() - _HOOK_OPTIONS - {"process_group"}:
        raise TypeError(
            f"{min(unknown)!r} is none of the hook's options: {_LISTED_OPTIONS}. "
            "DDP's own arguments go to whatever makes the DDP module"
        )
    return HookState(**options)


def bucket_cap_mb(state: HookState, device: torch.device) -> float | None:
    """The default bucket size. None stands for DDP's own.

    A GPU's step can be bound by the host's launches, and then every further bucket slows it. So
    there only the options that need fine buckets get them.
    """
    settings = state._settings
    is_named_plan = isinstance(settings.plan, str) and settings.plan != "auto"
    is_coarse = _streams.is_gpu(device) and not (settings.overlap_forward or is_named_plan)
    return None if is_coarse else FINE_BUCKET_CAP_MB


def split_options(
    options: Mapping[str, Any], *passed_through: type
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The hook's options, and those for DDP.

    DDP's options may include those of the classes that they are `passed_through` on their way.
    """
    others = {name: value for name, value in options.items() if name not in _HOOK_OPTIONS}
    takers = (*passed_through, DistributedDataParallel)
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    if unknown := others.keys() - known:
        raise TypeError(
            f"{min(unknown)!r} is neither an argument of "
            f"{' or '.join(taker.__name__ for taker in takers)} nor one of the hook's options: "
            f"{_LISTED_OPTIONS}"
        )
    if (cap := others.pop("bucket_cap_mb", None)) is not None:
        # A cap of no bytes crashes some versions of DDP, and one byte means the same.
        others["bucket_cap_mb"] = max(cap, 2**-20)
    return {name: options[name] for name in options.keys() & _HOOK_OPTIONS}, others


def register(ddp: DistributedDataParallel, state: HookState) -> HookState:
    """Connects at once, so that whatever is wrong is raised here and not in the first step."""
    if discovery.calls_a_hook(ddp):
        whose = "" if ddp.mixed_precision is None else ", for its mixed_precision"
        raise ValueError(f"this DDP module has a comm hook already{whose}, and DDP allows only one")
    state._connect(state._check(ddp), held=[])
    ddp.register_comm_hook(state, comm_hook)
    if ddp.bucket_bytes_cap < 1 << 20:
        ddp.bucket_bytes_cap = _COMPILER_CAP_BYTES  # the reducer has its own copy by now
    return state


def _as_ddp(module: object, function: str) -> DistributedDataParallel:
    ddp = discovery.uncompiled(module)
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(without_ddp.explain(ddp, function))
    return ddp
