"""The backend behind `torch.distributed.init_process_group("bucketline")`."""

from typing import Any

import torch.distributed as dist

from _bucketline_entry import NAME
from bucketline._backend import versions
from bucketline._backend.group import Group


def create_group(description: Any, options: object) -> dist.ProcessGroup:
    """Torch calls this on every member of a new group, with its `_DistributedBackendOptions`."""
    if options is not None:
        raise ValueError(f"the {NAME} backend takes no pg_options; got {options!r}")
    _check_devices(versions.requested_backends())
    versions.adapt_torch()
    return Group(
        description.store,
        description.group_rank,
        description.group_size,
        timeout=description.timeout,
        job_ranks=description.global_ranks_in_group,
    )


def _check_devices(backends: dict[str, str]) -> None:
    if backends.keys() <= {"cpu"}:
        return
    given = ",".join(f"{device}:{backend}" for device, backend in backends.items())
    raise ValueError(
        f"cannot make a group of {given!r}: the {NAME} backend serves CPU tensors only, and torch "
        "drops a group's other backends beside one that is written in Python. Initialise torch "
        f'with the other backend, and call new_group(backend="{NAME}") for the CPU tensors'
    )
