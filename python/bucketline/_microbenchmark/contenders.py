"""The same collective as a call to Bucketline, and as a call to torch.distributed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from bucketline import _options
from bucketline._comm.communicator import Communicator
from bucketline._microbenchmark.case import Buffers, Case

# Takes `async_op`.
Call = Callable[..., Any]

# Torch's functions that take one tensor for all shares, by their names before 2.13.
_OLDER_NAMES = {"reduce_scatter": "reduce_scatter_tensor", "all_gather": "all_gather_into_tensor"}


def bucketline_call(
    comm: Communicator, case: Case, buffers: Buffers, algorithm: str, lane: int
) -> Call:
    if case.collective == "sendrecv":
        return _Exchange(
            partial(comm.recv, buffers.output, case.neighbour(-1), lane=lane, async_op=True),
            partial(comm.send, buffers.input, case.neighbour(1), lane=lane, async_op=True),
        )
    given = {"op": case.op, "root": case.root, "compression": case.compression}
    options = {name: value for name, value in given.items() if value is not None}
    if algorithm != "auto":
        options["algorithm"] = algorithm
    return partial(getattr(comm, case.collective), *_tensors(case, buffers), lane=lane, **options)


def torch_call(case: Case, buffers: Buffers) -> Call:
    name, output, input = case.collective, buffers.output, buffers.input
    if name == "sendrecv":
        return _Exchange(
            partial(dist.irecv, output, case.neighbour(-1)),
            partial(dist.isend, input, case.neighbour(1)),
        )
    if name in ("gather", "scatter"):
        own, whole = (input, output) if name == "gather" else (output, input)
        shares = list(whole.tensor_split(case.world_size)) if case.rank == case.root else None
        return partial(getattr(dist, name), own, shares, case.root)
    options: dict[str, Any] = {}
    if case.op is not None:
        options["op"] = getattr(dist.ReduceOp, _options.TORCH_OP_NAMES[case.op])
    if case.root is not None:
        options["src" if name == "broadcast" else "dst"] = case.root
    function = getattr(dist, f"{name}_single", None) or getattr(dist, _OLDER_NAMES.get(name, name))
    return partial(function, *_tensors(case, buffers), **options)


def _tensors(case: Case, buffers: Buffers) -> tuple[object, ...]:
    if case.collective == "barrier":
        return ()
    return (buffers.output,) if buffers.input is buffers.output else (buffers.output, buffers.input)


class _Exchange:
    """A receive and a send at once, as one call that is also its own handle."""

    def __init__(self, *starts: Callable[[], Any]) -> None:
        self._starts = starts
        self._works: list[Any] = []

    def __call__(self, async_op: bool = False) -> "_Exchange":
        self._works = [start() for start in self._starts]
        if not async_op:
            self.wait()
        return self

    def wait(self) -> None:
        for work in self._works:
            work.wait()
