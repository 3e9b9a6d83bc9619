"""Runs torch.distributed's calls on a Context. The methods have ProcessGroup's signatures."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bucketline import _core
from bucketline._backend import sparse
from bucketline._backend.failures import first_cause
from bucketline._backend.tensors import are_even_shares, movable, only, private_copies
from bucketline._backend.work import Work
from bucketline._comm.context import ANY_SOURCE, Context
from bucketline._errors import CollectiveTimeout, Error

Tensor = torch.Tensor
Tensors = list[Tensor]
Options = Any  # one of torch's AllreduceOptions and so on

_NO_TIME = timedelta(0)
_SUM = dist.ReduceOp.SUM
_PREMUL_SUM = dist.ReduceOp.PREMUL_SUM.value
# The core checks options once for each object that it sees, so equal ops must be one object.
_OPS = {op.value: op for op in dist.ReduceOp.RedOpType.__members__.values()}


class Collectives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rank, self._size = context.rank, context.world_size
        self._batch: list[Work] | None = None
        self.last_started: _core.Work | None = None

    def allreduce(self, tensors: Tensors, opts: Options) -> Work:
        if only(tensors).is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options) -> Work:
        op, _ = _reduction(opts, tensors, in_place=True)
        if len(tensors) == 1 or len({tensor.dtype for tensor in tensors}) == 1:
            return self._work(tensors, self._run(opts, "all_reduce", tensors, op=op))
        return self._work(
            tensors, *[self._run(opts, "all_reduce", each, op=op) for each in tensors]
        )

    def _allreduce_sparse(self, tensor: Tensor, opts: Options) -> Work:
        op, _ = _reduction(opts, [tensor], in_place=True)
        if op is not _OPS[_SUM.value]:
            raise ValueError(f"sparse tensors can only be summed; got {op}")
        try:
            sparse.all_reduce(self._context, tensor)
        except Error as error:
            raise first_cause(error) from None
        return self._work([tensor])

    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        data = movable(only(tensors))
        return self._work(tensors, self._run(opts, "broadcast", data, root=opts.rootRank))

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        root = opts.rootRank
        op, (data,) = _reduction(opts, [only(tensors)], in_place=root == self._rank)
        return self._work(tensors, self._run(opts, "reduce", data, root=root, op=op))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        return self._work(only(outputs), *self._all_gather(outputs[0], only(inputs), opts))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        """`outputs` has a list for each rank."""
        parts = [
            part
            for *column, input in zip(*outputs, inputs, strict=True)
            for part in self._all_gather(column, input, opts)
        ]
        return self._work([tensor for row in outputs for tensor in row], *parts)

    def _all_gather(self, outputs: Tensors, input: Tensor, opts: Options) -> list[Any]:
        is_even = are_even_shares(outputs, input, self._rank, self._size)
        targets = [movable(output) for output in outputs]
        if is_even:
            return [self._run(opts, "all_gather", targets, movable(input))]
        outputs[self._rank].detach().copy_(input.detach().reshape_as(outputs[self._rank]))
        return [self._run(opts, "broadcast", each, root=root) for root, each in enumerate(targets)]

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self._work([output], self._run(opts, "all_gather", movable(output), movable(input)))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        pairs = list(zip(map(movable, outputs), map(movable, inputs), strict=True))
        return self._work(outputs, *[self._run(opts, "all_gather", *pair) for pair in pairs])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        output = only(outputs)
        op, sources = _reduction(opts, only(inputs), in_place=False)
        if are_even_shares(sources, output, self._rank, self._size):
            return self._work(outputs, self._run(opts, "reduce_scatter", output, sources, op=op))
        sources = private_copies(sources)
        sources[self._rank] = output.detach().copy_(sources[self._rank].reshape_as(output))
        parts = [self._run(opts, "reduce", each, root=at, op=op) for at, each in enumerate(sources)]
        return self._work(outputs, *parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        op, source = _reduction(opts, [input], in_place=False)
        return self._work([output], self._run(opts, "reduce_scatter", output, source, op=op))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options
    ) -> Work:
        op, sources = _reduction(opts, inputs, in_place=False)
        pairs = list(zip(outputs, sources, strict=True))
        parts = [self._run(opts, "reduce_scatter", *pair, op=op) for pair in pairs]
        return self._work(outputs, *parts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        root, input = opts.rootRank, only(inputs)
        results = self._even_shares(only(outputs), input) if root == self._rank else []
        targets = [movable(each) for each in results] or None
        return self._work(results, self._run(opts, "gather", targets, movable(input), root=root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        part = self._run(opts, "gather", movable(output), movable(input), root=opts.rootRank)
        return self._work([output], part)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        root, output = opts.rootRank, only(outputs)
        given = self._even_shares(only(inputs), output) if root == self._rank else []
        sources = [movable(each) for each in given] or None
        return self._work(outputs, self._run(opts, "scatter", movable(output), sources, root=root))

    def _even_shares(self, tensors: Tensors, own: Tensor) -> Tensors:
        if not are_even_shares(tensors, own, self._rank, self._size):
            sizes = [tensor.numel() for tensor in tensors]
            raise ValueError(f"every rank's tensor must have {own.numel()} elements; got {sizes}")
        return tensors

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        targets, sources = [movable(each) for each in outputs], [movable(each) for each in inputs]
        part = self._run(
            opts,
            "all_to_all",
            targets,
            sources,
            output_sizes=[target.numel() for target in targets],
            input_sizes=[source.numel() for source in sources],
        )
        return self._work(outputs, part)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Options,
    ) -> Work:
        part = self._run(
            opts,
            "all_to_all",
            movable(output),
            movable(input),
            output_sizes=self._elements_in(output_rows, output),
            input_sizes=self._elements_in(input_rows, input),
        )
        return self._work([output], part)

    def _elements_in(self, rows: Sequence[int], tensor: Tensor) -> list[int] | None:
        if rows:
            width = math.prod(tensor.shape[1:])
            return [count * width for count in rows]
        if tensor.dim() == 0 or tensor.shape[0] % self._size:
            shape = list(tensor.shape)
            raise ValueError(f"cannot split the rows of shape {shape} evenly in {self._size}")
        return None

    def barrier(self, opts: Options) -> Work:
        return self._work([], self._run(opts, "barrier"))

    def monitored_barrier(self, timeout: timedelta | None) -> None:
        """As with Gloo, only rank 0 keeps the time. It always names every absent rank."""
        opts = dist.distributed_c10d.BarrierOptions()
        opts.asyncOp = False
        if self._rank == 0 and timeout is not None:
            opts.timeout = max(timeout, timedelta(milliseconds=1))
        self.barrier(opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._pass_on("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._pass_on("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._pass_on("recv", tensors, ANY_SOURCE, tag)

    def _pass_on(self, call: str, tensors: Tensors, peer: Any, tag: int) -> Work:
        data = movable(only(tensors))
        try:
            part = self._context.run(call, data, peer=peer, tag=tag, async_op=True)
        except Error as error:
            raise first_cause(error) from None
        except ValueError:
            if call != "send":
                raise
            part = self._context.run(call, private_copies(data), peer=peer, tag=tag, async_op=True)
        return self._work(tensors, part)

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        works, self._batch = self._batch or [], None
        return Work.joint(self._context, works)

    def _work(self, results: Tensors, *parts: Any) -> Work:
        work = Work(self._context, parts if parts and parts[0] is not None else (), results)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _run(
        self, opts: Options, call: str, output: Any = None, input: Any = None, **more: Any
    ) -> Any:
        """Returns the core's handle, or None if the call has ended."""
        has_timeout = opts.timeout > _NO_TIME
        is_async = opts.asyncOp or has_timeout
        run = self._context.run
        try:
            try:
                part = run(call, output, input, async_op=is_async, **more)
            except ValueError:
                if input is None:
                    raise
                # Torch allows inputs that overlap, as in scatter([t] * n). Nothing was sent yet.
                part = run(call, output, private_copies(input), async_op=is_async, **more)
            if has_timeout:
                return self._end_within(part, opts.timeout)
        except Error as error:
            raise first_cause(error) from None
        self.last_started = part
        return part

    def _end_within(self, part: _core.Work, timeout: timedelta) -> None:
        try:
            part.wait(timeout)
        except CollectiveTimeout as error:
            self._context.fail(error)
            raise


def _reduction(opts: Options, tensors: Tensors, *, in_place: bool) -> tuple[object, Tensors]:
    """The core's op and its operands. PREMUL_SUM is a sum of scaled tensors."""
    op = opts.reduceOp
    kind = op.op.value
    if kind != _PREMUL_SUM:
        return _OPS[kind], tensors
    _, factor = op.__getstate__()
    scale = Tensor.mul_ if in_place else Tensor.mul
    return _OPS[_SUM.value], [scale(tensor.detach(), float(factor)) for tensor in tensors]
