"""Whether a job that runs without `overlap_forward` could use it."""

from collections.abc import Iterable

import torch
from torch._dynamo.utils import counters

from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.delivery.deferred.optimizers import SAFE_IN_PIECES


def could_defer(module: DdpModule, optimizers: Iterable[type]) -> bool:
    """It cannot foresee reads in the training loop, which the report names once they happen."""
    has_compiled = counters["stats"]["unique_graphs"] > 0
    return (
        (not has_compiled or module.has_compiled_blocks)
        and all(each in SAFE_IN_PIECES for each in optimizers)
        and all(type(each) is torch.nn.Parameter for each in module.dense)
    )
