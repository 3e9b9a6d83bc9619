"""Gives a DDP module a new reducer, since one can change neither its buckets' size nor its hook."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel


def has_default_buckets(ddp: DistributedDataParallel) -> bool:
    return ddp.bucket_bytes_cap_default and not ddp.bucket_bytes_cap_list


def bucket_sizes(ddp: DistributedDataParallel) -> dict[str, Any]:
    """The module's attributes from which it sizes a reducer's buckets."""
    return {
        name: each for name, each in vars(ddp).items() if name.startswith(("bucket", "_bucket"))
    }


def uniform_sizes(ddp: DistributedDataParallel, cap_mb: float) -> dict[str, Any]:
    """What `bucket_sizes` would be under `bucket_cap_mb=cap_mb`."""
    cap = int(cap_mb * 2**20)
    sizes: dict[str, Any] = {"bucket_bytes_cap": cap, "bucket_bytes_cap_default": False}
    if hasattr(ddp, "_bucket_config"):  # torch 2.11 has none
        sizes["_bucket_config"] = dataclasses.replace(
            ddp._bucket_config, bucket_bytes_cap=cap, first_bucket_bytes_cap=cap
        )
    return sizes


def replace(ddp: DistributedDataParallel, sizes: dict[str, Any]) -> None:
    """The new reducer has these `sizes` and no comm hook. This needs no other rank."""
    if ddp._lazy_init_ran:
        # A forward pass may have armed the old reducer. Freed, it would let the backward pass end
        # without averaging anything. Kept, it calls the old hook, which is closed and raises.
        weakref.finalize(ddp, id, ddp.reducer)
    del ddp.reducer, ddp.logger
    vars(ddp).update(sizes, _comm_hooks=[], _has_rebuilt_buckets=False)
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()


def call_before_next_hook(
    ddp: DistributedDataParallel, callback: Callable[[DistributedDataParallel, str], None]
) -> None:
    """`callback` gets the name of the next comm hook to be registered, and must call `replace`."""
    assert ddp.logger is not None
    ddp.logger._set_comm_hook_name("")  # or attach() would refuse the module
    vars(ddp)["logger"] = _LoggerProxy(ddp, callback)


class _LoggerProxy:
    """DDP tells its logger of a hook before it registers it. A copy of DDP gets a new one."""

    def __init__(self, ddp: DistributedDataParallel, callback: Callable[..., None]) -> None:
        self._ddp, self._logger, self._callback = weakref.ref(ddp), ddp.logger, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def _set_comm_hook_name(self, name: str) -> None:
        ddp: Any = self._ddp()
        self._callback(ddp, name)
        ddp.logger._set_comm_hook_name(name)
