"""Runs torch.distributed's calls on a Context. The methods have the signatures of torch's."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from bucketline import _options
from bucketline._backend import sparse, versions
from bucketline._backend.tensors import are_even_shares, by_rank, movable, only, private_copies
from bucketline._backend.work import Results, Work
from bucketline._comm.context import Context, Relay
from bucketline._errors import CollectiveTimeout, Error

Tensor = torch.Tensor
Tensors = list[Tensor]
Options = Any  # one of torch's AllreduceOptions and so on

NAME = "bucketline"
# Gets each new Work, while a call is on its way through torch's dispatcher.
STARTED: ContextVar[list[Work] | None] = ContextVar("started", default=None)

_RELAY = Relay()  # lets the groups of a process agree on who failed
_NO_TIME, _SHORTEST_TIME = timedelta(0), timedelta(milliseconds=1)
_OPS = {getattr(dist.ReduceOp, name).value: op for op, name in _options.TORCH_OP_NAMES.items()}


class Backend(versions.TorchBackend):  # type: ignore[misc]
    """Raises an output's version counter where Gloo does. Doing it elsewhere breaks programs."""

    supports_splitting = True
    supports_coalescing = False
    options: Any = None

    def __init__(
        self, store: dist.Store, rank: int, job_ranks: Sequence[int], timeout: timedelta
    ) -> None:
        self._rank, self._size = rank, len(job_ranks)
        if versions.HAS_PYTHON_BACKENDS:
            super().__init__(rank, self._size)
        self.context = Context(
            dist.ProcessGroup(store, rank, self._size),
            lanes=1,
            transport="auto",
            gpu_network="tcp",
            timeout=_options.check_timeout(timeout),
            job_ranks=job_ranks,
            relay=_RELAY,
        )
        self.store, self.group_name = store, ""
        self.options = versions.BackendOptions(NAME, timeout)
        self._job_ranks = job_ranks
        self._batch: list[Work] | None = None
        self._collectives = 0

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def set_timeout(self, timeout: timedelta | float) -> None:
        self.context.set_timeout(_options.check_timeout(timeout))
        self.options._timeout = timedelta(seconds=self.context.timeout)

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Options) -> "Backend | None":
        if not ranks or len(set(ranks).intersection(range(self._size))) != len(ranks):
            raise ValueError(f"expected different ranks from 0 to {self._size - 1}; got {ranks}")
        if self._rank not in ranks:
            return None
        job_ranks = [self._job_ranks[rank] for rank in ranks]
        return Backend(store, ranks.index(self._rank), job_ranks, opts._timeout)

    def abort(self) -> None:
        self.context.abort("it aborted the process group")
        self.context.close(Error("the process group was aborted"))

    def shutdown(self) -> None:
        """Waits for pending collectives, but not for a send or receive that nobody may match."""
        if self.context.is_busy:
            self.context.withdraw(Error("the process group was destroyed"))
        self.context.close()

    def allreduce(self, tensors: Tensors, opts: Options) -> Work:
        data = only(tensors)
        op, _ = _reduction(opts, tensors, in_place=True)
        if not data.is_sparse:
            return self._work(tensors, self._run(opts, "all_reduce", data, op=op))
        if op != "sum":
            raise ValueError(f"sparse tensors can only be summed; got {op}")
        sparse.all_reduce(data, self._size, partial(self._run, _blocking(), "all_gather"))
        return self._work(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options) -> Work:
        op, _ = _reduction(opts, tensors, in_place=True)
        fused = [tensors] if len({tensor.dtype for tensor in tensors}) == 1 else tensors
        increment_version(tensors)
        return self._work(tensors, *[self._run(opts, "all_reduce", each, op=op) for each in fused])

    def broadcast(self, tensors: Tensors, opts: Options) -> Work:
        return self._work(tensors, self._run(opts, "broadcast", only(tensors), root=opts.rootRank))

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        root = opts.rootRank
        op, data = _reduction(opts, [only(tensors)], in_place=root == self._rank)
        return self._work(tensors, self._run(opts, "reduce", data, root=root, op=op))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        return self._work(only(outputs), *self._all_gather(outputs[0], only(inputs), opts))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        """`outputs` has a list for each rank."""
        columns = zip(*outputs, inputs, strict=True)
        parts = [part for *shares, own in columns for part in self._all_gather(shares, own, opts)]
        return self._work(outputs if self._size > 1 else outputs[0], *parts)

    def _all_gather(self, outputs: Tensors, input: Tensor, opts: Options) -> list[Any]:
        if are_even_shares(outputs, input, self._rank, self._size):
            return [self._run(opts, "all_gather", outputs, input)]
        increment_version(outputs)
        outputs[self._rank].detach().copy_(input.detach().reshape_as(outputs[self._rank]))
        return [self._run(opts, "broadcast", each, root=root) for root, each in enumerate(outputs)]

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        part = self._run(opts, "all_gather", output, input)
        return self._work(partial(by_rank, output, self._size), part)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        parts = [self._run(opts, "all_gather", *pair) for pair in zip(outputs, inputs, strict=True)]
        shares = zip(*(by_rank(output, self._size) for output in outputs), strict=True)
        return self._work([*map(list, shares)] if self._size > 1 else outputs, *parts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        output = only(outputs)
        if are_even_shares(only(inputs), output, self._rank, self._size):
            return self._work(outputs, self._reduce_scatter(output, inputs[0], opts))
        op, sources = _reduction(opts, private_copies(inputs[0]), in_place=True)
        sources[self._rank] = output.detach().copy_(sources[self._rank].reshape_as(output))
        parts = [self._run(opts, "reduce", each, root=at, op=op) for at, each in enumerate(sources)]
        return self._work(outputs, *parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self._work([output], self._reduce_scatter(output, [input], opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return self._work(
            outputs, *[self._reduce_scatter(out, [each], opts) for out, each in pairs]
        )

    def _reduce_scatter(self, output: Tensor, inputs: Tensors, opts: Options) -> Any:
        """Gloo reduces a copy, so the caller may reuse the inputs as soon as the call returns."""
        own = private_copies(inputs) if opts.asyncOp else inputs
        op, sources = _reduction(opts, own, in_place=opts.asyncOp)
        return self._run(opts, "reduce_scatter", output, sources, op=op)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        shares = self._roots_shares(outputs, only(inputs), opts)
        return self._work(shares, self._run(opts, "gather", shares, inputs, root=opts.rootRank))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        outputs = [output] if opts.rootRank == self._rank else []
        return self._work(outputs, self._run(opts, "gather", outputs, input, root=opts.rootRank))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        shares = self._roots_shares(inputs, only(outputs), opts)
        return self._work(outputs, self._run(opts, "scatter", outputs, shares, root=opts.rootRank))

    def _roots_shares(self, lists: list[Tensors], own: Tensor, opts: Options) -> Tensors:
        if opts.rootRank != self._rank:
            return []
        if not are_even_shares(only(lists), own, self._rank, self._size):
            sizes = [tensor.numel() for tensor in lists[0]]
            raise ValueError(f"every rank's tensor must have {own.numel()} elements; got {sizes}")
        return lists[0]

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options) -> Work:
        ins, outs = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
        part = self._run(opts, "all_to_all", outputs, inputs, output_sizes=outs, input_sizes=ins)
        increment_version(outputs)
        return self._work(outputs, part)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_rows: list[int], in_rows: list[int], opts: Options
    ) -> Work:
        ins, outs = self._elements_in(in_rows, input), self._elements_in(out_rows, output)
        part = self._run(opts, "all_to_all", output, input, output_sizes=outs, input_sizes=ins)
        return self._work([output], part)

    def _elements_in(self, rows: list[int], tensor: Tensor) -> list[int] | None:
        if not rows and (tensor.dim() == 0 or tensor.shape[0] % self._size):
            raise ValueError(f"cannot split the rows of shape {[*tensor.shape]} evenly")
        return [count * math.prod(tensor.shape[1:]) for count in rows] or None

    def barrier(self, opts: Options) -> Work:
        return self._work([], self._run(opts, "barrier"))

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        """As with Gloo, only rank 0 keeps the time. It always names every absent rank."""
        is_timed = self._rank == 0 and opts.timeout >= _NO_TIME
        self._run(_blocking(max(opts.timeout, _SHORTEST_TIME) if is_timed else _NO_TIME), "barrier")

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        part = self.context.run("send", movable(only(tensors)), peer=peer, tag=tag, async_op=True)
        return self._work(tensors, part)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        part = self.context.run("recv", movable(only(tensors)), peer=peer, tag=tag, async_op=True)
        return self._work(tensors, part)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        part = self.context.run("recv", movable(only(tensors)), tag=tag, async_op=True)
        return self._work(tensors, part)

    @versions.untraced
    def start_coalescing(self, device: object = None) -> None:
        self._batch = []

    @versions.untraced
    def end_coalescing(self, device: object = None) -> Work:
        works, self._batch = self._batch or [], None
        return Work.joint(self.context, works)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def _work(self, results: Results, *parts: Any) -> Work:
        work = Work(self.context, parts if parts and parts[0] is not None else (), results)
        if self._batch is not None:
            self._batch.append(work)
        if (started := STARTED.get()) is not None:
            started.append(work)
        return work

    def _run(
        self, opts: Options, call: str, output: Any = None, input: Any = None, **more: Any
    ) -> Any:
        """Returns the core's handle, or None if the call has ended."""
        if call in ("all_gather", "reduce_scatter", "gather"):
            increment_version(output)
        if output is not None and "op" not in more:
            output, input = movable(output), movable(input)
        has_timeout = opts.timeout > _NO_TIME
        run, is_async = self.context.run, opts.asyncOp or has_timeout
        try:
            try:
                part = run(call, output, input, async_op=is_async, **more)
            except ValueError:
                if input is None:
                    raise
                # Torch allows inputs that overlap, as in scatter([t] * n). Nothing was sent yet.
                part = run(call, output, private_copies(input), async_op=is_async, **more)
            self._collectives += 1
            return part.wait(opts.timeout) if has_timeout else part
        except CollectiveTimeout as error:
            if has_timeout:
                self.context.fail(error)
            raise


def _blocking(timeout: timedelta = _NO_TIME) -> Options:
    return SimpleNamespace(asyncOp=False, timeout=timeout)


def _reduction(opts: Options, tensors: Tensors, *, in_place: bool) -> tuple[str, Tensors]:
    """The core's op and its operands. PREMUL_SUM is a sum of scaled tensors."""
    op = opts.reduceOp
    if (name := _OPS.get(op.op.value)) is not None:
        return name, tensors
    _, factor = op.__getstate__()
    scale = Tensor.mul_ if in_place else Tensor.mul
    return "sum", [scale(tensor.detach(), float(factor)) for tensor in tensors]
