"""The backend behind `torch.distributed.init_process_group("bucketline")`."""

from typing import Any

from bucketline._backend import versions
from bucketline._backend.collectives import NAME, Backend
from bucketline._backend.group import ProcessGroupBucketline


def create_group(description: Any, options: object) -> ProcessGroupBucketline | Backend:
    """Torch calls this on every member of a new group, with its `_DistributedBackendOptions`.

    Our group takes the place of torch's own, with all its backends. So if there are others, as in
    "cpu:bucketline,cuda:nccl", torch gets only the Backend, and the `options` are not for us.
    """
    is_mixed = versions.has_other_backends(description)
    if options is not None and not is_mixed:
        raise ValueError(f"the {NAME} backend takes no pg_options; got {options!r}")
    job_ranks = description.global_ranks_in_group or range(description.group_size)
    backend = Backend(description.store, description.group_rank, job_ranks, description.timeout)
    # From now on C++ keeps the backend alive, even inside a debug wrapper.
    group = ProcessGroupBucketline(backend)
    return backend if is_mixed else group
