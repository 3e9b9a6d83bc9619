"""NCCL's communicators cannot deadlock side by side only if the order of launches binds them.

That order then binds every communicator of the process, and so does not suit every program.
"""

import functools
import os

import torch
import torch.distributed as dist

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def bind_launch_order() -> None:
    """NCCL reads its variable once, so setting it late would be a lie."""
    has_started = is_binding.cache_info().currsize or _torch_may_have_started_nccl()
    if dist.is_nccl_available() and not has_started:
        os.environ.setdefault(_VARIABLE, "1")


@functools.cache
def is_binding() -> bool:
    """For whoever is about to start NCCL."""
    return os.environ.get(_VARIABLE) == "1"


def _torch_may_have_started_nccl() -> bool:
    """Torch has several backends for NCCL, and only some wait for their first call and say so."""
    cuda = torch.device("cuda")
    groups = [each for each in dist.distributed_c10d._world.pg_map if cuda in each._device_types]
    outer = (group._get_backend(cuda) for group in groups)
    backends = (getattr(each, "wrapped_pg", each) for each in outer)  # under torch's debug mode
    return any(
        not hasattr(each, "_is_initialized") or each._is_initialized()
        for each in backends
        if "nccl" in each.name().lower()
    )
