"""Collectives on tensors, in place."""

from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from bucketline import _options
from bucketline._comm.context import Context, Tensors, Work, refuse_closed

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType

_OP_NAMES = {getattr(dist.ReduceOp, name): op for op, name in _options.TORCH_OP_NAMES.items()}


class Communicator:
    """Collectives and transfers between the ranks of a process group, which all create it together.

    A call takes one tensor, or a list that it treats as one fused buffer. All ranks must make the
    same collectives on a lane in the same order. With `async_op=True` a call returns a handle with
    `wait()`, `is_completed()` and `get_future()`, and its tensors belong to it until it has ended.
    Autograd learns of a change to a tensor wherever it does with Gloo's collectives.
    """

    __module__ = "bucketline"

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        lanes: int = 2,
        transport: str = "auto",
        gpu_transport: str = "auto",
        gpu_network: str = "auto",
        lossless: bool | str = "auto",
        timeout: float | timedelta | None = None,
    ) -> None:
        lanes = _options.check_integer("lanes", lanes, 1, _options.MAX_LANES)
        checked = _options.check_connection(
            transport=transport,
            gpu_transport=gpu_transport,
            gpu_network=gpu_network,
            lossless=lossless,
            timeout=timeout,
        )
        self._context = Context(process_group, lanes=lanes, **checked)
        self._run = self._context.run  # a small all-reduce would feel the second lookup

    @property
    def rank(self) -> int:
        return self._context.rank

    @property
    def world_size(self) -> int:
        return self._context.world_size

    def all_reduce(
        self,
        tensors: Tensors,
        *,
        op: Op = "sum",
        algorithm: str = "auto",
        compression: str | None = None,
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Leaves the reduction on every rank, with the same bits."""
        work = self._run(
            "all_reduce",
            tensors,
            op=op if type(op) is str else _name_of(op),
            algorithm=algorithm,
            compression=compression,
            lane=lane,
            async_op=async_op,
        )
        if type(tensors) is not Tensor and not isinstance(tensors, Tensor):  # the first is quicker
            increment_version(tensors)
        return work

    def broadcast(
        self,
        tensors: Tensors,
        *,
        root: int = 0,
        algorithm: str = "auto",
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Copies the root's tensors to every rank."""
        return self._run(
            "broadcast", tensors, root=root, algorithm=algorithm, lane=lane, async_op=async_op
        )

    def reduce(
        self,
        tensors: Tensors,
        *,
        root: int = 0,
        op: Op = "sum",
        algorithm: str = "auto",
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Leaves the reduction on the root. The other ranks' tensors stay as they are."""
        op = _name_of(op)
        return self._run(
            "reduce", tensors, root=root, op=op, algorithm=algorithm, lane=lane, async_op=async_op
        )

    def reduce_scatter(
        self,
        output: Tensors,
        input: Tensors,
        *,
        op: Op = "sum",
        algorithm: str = "auto",
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Reduces `input`, and leaves share r of the result in rank r's `output`."""
        op = _name_of(op)
        work = self._run(
            "reduce_scatter",
            output,
            input,
            op=op,
            algorithm=algorithm,
            lane=lane,
            async_op=async_op,
        )
        increment_version(output)
        return work

    def all_gather(
        self,
        output: Tensors,
        input: Tensors,
        *,
        algorithm: str = "auto",
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Fills `output` with every rank's `input`, in the order of the ranks."""
        work = self._run(
            "all_gather", output, input, algorithm=algorithm, lane=lane, async_op=async_op
        )
        increment_version(output)
        return work

    def gather(
        self,
        output: Tensors | None,
        input: Tensors,
        root: int = 0,
        *,
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Fills the root's `output` with every rank's `input`. Other ranks' `output` is ignored."""
        work = self._run("gather", output, input, root=root, lane=lane, async_op=async_op)
        if output is not None and root == self.rank:
            increment_version(output)
        return work

    def scatter(
        self,
        output: Tensors,
        input: Tensors | None,
        root: int = 0,
        *,
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Gives rank r share r of the root's `input`. Other ranks' `input` is ignored."""
        return self._run("scatter", output, input, root=root, lane=lane, async_op=async_op)

    def all_to_all(
        self,
        output: Tensors,
        input: Tensors,
        output_sizes: Sequence[int] | None = None,
        input_sizes: Sequence[int] | None = None,
        *,
        lane: int = 0,
        async_op: bool = False,
    ) -> Work | Any:
        """Sends share r of `input` to rank r, and fills share r of `output` from rank r.

        The sizes count each share's elements. Without them the shares are equal.
        """
        work = self._run(
            "all_to_all",
            output,
            input,
            output_sizes=output_sizes,
            input_sizes=input_sizes,
            lane=lane,
            async_op=async_op,
        )
        if not isinstance(output, Tensor):
            increment_version(output)
        return work

    def send(
        self, tensors: Tensors, dst: int, tag: int = 0, *, lane: int = 0, async_op: bool = False
    ) -> Work | Any:
        """Ends once `dst` has posted the matching `recv`, and the tensors may be changed again."""
        return self._run("send", tensors, peer=dst, tag=tag, lane=lane, async_op=async_op)

    def recv(
        self, tensors: Tensors, src: int, tag: int = 0, *, lane: int = 0, async_op: bool = False
    ) -> Work | Any:
        """Fills the tensors from the oldest unmatched `send` of `src` with this tag and lane."""
        return self._run("recv", tensors, peer=src, tag=tag, lane=lane, async_op=async_op)

    def barrier(
        self, *, algorithm: str = "auto", lane: int = 0, async_op: bool = False
    ) -> Work | Any:
        """Ends once every rank has reached it on this lane."""
        return self._run("barrier", algorithm=algorithm, lane=lane, async_op=async_op)

    def close(self) -> None:
        """Waits for pending collectives, then frees everything. Later calls raise."""
        self._close(None)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        closed = ", closed" if self._context.is_closed else ""
        return f"<Communicator: rank {self.rank} of {self.world_size}{closed}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be copied or pickled; create one in each process")

    def _close(self, cause: BaseException | None) -> None:
        self._run = refuse_closed
        self._context.close(cause)


def _name_of(op: Any) -> Any:
    """Of one of torch's ops. The core checks whatever else it is."""
    kind = getattr(op, "op", op)  # a ReduceOp wraps its kind
    return _OP_NAMES.get(kind, str(kind)) if type(kind) is dist.ReduceOp.RedOpType else op
