"""Collectives on tensors, in place."""

import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from bucketline import _core, _options, _rendezvous
from bucketline._errors import Error

if TYPE_CHECKING:
    from bucketline._gpu import GpuPath

Tensors = torch.Tensor | Sequence[torch.Tensor]
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType

_UNATTENDED_TIMEOUT = 20.0
_TORCH_OPS = {"SUM": "sum", "AVG": "avg", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}


class Work(Protocol):
    """An asynchronous collective."""

    def is_completed(self) -> bool: ...
    def wait(self) -> None: ...


def _refuse_closed(*call: object) -> NoReturn:
    raise Error("the communicator is closed")


class _Paths:
    """What a communicator has to close. Its finalizer holds this, and not the communicator."""

    def __init__(self, host: _core.Communicator) -> None:
        self.host: _core.Communicator | None = host
        self.gpu: GpuPath | None = None
        self.gpu_device = -1

    def close(self, cause: BaseException | None = None) -> None:
        host, gpu, self.host, self.gpu = self.host, self.gpu, None, None
        if host is None:
            return
        if isinstance(cause, SystemExit) and not cause.code:
            cause = None
        # After an exception the other ranks may never match what is pending.
        if cause is not None and host.is_busy():
            host.abort(f"left after {type(cause).__name__}: {cause}")
        try:
            if gpu is not None:
                gpu.close(cause is not None)
        finally:
            host.close()

    def close_unattended(self) -> None:
        # An exception that ended in sys.exit(), as under mp.spawn, cannot be seen from here.
        if self.host is not None:
            self.host.shorten_timeout(_UNATTENDED_TIMEOUT)
        self.close(getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None)


class Communicator:
    """Collectives between the ranks of a process group, which all create it together.

    A collective takes one tensor, or a list that it treats as one fused buffer. All ranks must make
    the same calls on a lane in the same order. With `async_op=True` a call returns a handle with
    `wait()` and `is_completed()`, and its tensors belong to the collective until then.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        lanes: int = 2,
        transport: str = "auto",
        timeout: float | timedelta = 600,
    ) -> None:
        self._connect({}, process_group, lanes, transport, timeout)

    @classmethod
    def _agreeing(
        cls,
        settings: Mapping[str, object],
        process_group: dist.ProcessGroup | None,
        *,
        lanes: int,
        transport: str,
        timeout: float | timedelta,
    ) -> "Communicator":
        """A communicator whose set-up also fails unless all ranks pass equal `settings`."""
        communicator = cls.__new__(cls)
        communicator._connect(settings, process_group, lanes, transport, timeout)
        return communicator

    def _connect(
        self,
        settings: Mapping[str, object],
        process_group: object,
        lanes: object,
        transport: object,
        timeout: object,
    ) -> None:
        self._lanes = _options.check_integer("lanes", lanes, 1, _options.MAX_LANES)
        self._transport = _options.check_choice("transport", transport, _options.TRANSPORTS)
        self._timeout = _options.check_timeout(timeout)
        group = _rendezvous.resolve_group(process_group)
        self._rank, self._world_size = group.rank(), group.size()
        connection = _rendezvous.connect(
            group,
            lanes=self._lanes,
            transport=self._transport,
            timeout=self._timeout,
            settings=settings,
        )
        self._board, self._places = connection.board, connection.places
        self._hosts = tuple(place.host for place in connection.places)
        self._enter = connection.native.entry()
        self._paths = _Paths(connection.native)
        self._gpu_set_up = threading.Lock()
        self._finalizer = weakref.finalize(self, self._paths.close_unattended)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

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
        return self._enter(
            self, "all_reduce", op, algorithm, compression, 0, lane, tensors, None, None, async_op
        )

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
        return self._enter(
            self, "broadcast", "sum", algorithm, None, root, lane, tensors, None, None, async_op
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
        return self._enter(
            self, "reduce", op, algorithm, None, root, lane, tensors, None, None, async_op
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
        return self._enter(
            self, "reduce_scatter", op, algorithm, None, 0, lane, output, input, None, async_op
        )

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
        return self._enter(
            self, "all_gather", "sum", algorithm, None, 0, lane, output, input, None, async_op
        )

    def barrier(
        self, *, algorithm: str = "auto", lane: int = 0, async_op: bool = False
    ) -> Work | Any:
        """Ends once every rank has reached it on this lane."""
        if (gpu := self._paths.gpu) is not None:
            algorithm = "auto" if algorithm == "nccl" else algorithm
            if not async_op:
                gpu.drain()
        return self._enter(
            self, "barrier", "sum", algorithm, None, 0, lane, None, None, None, async_op
        )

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
        closed = ", closed" if self._paths.host is None else ""
        return f"<Communicator: rank {self._rank} of {self._world_size}{closed}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be copied or pickled; create one in each process")

    def _all_reduce_with_feedback(
        self,
        tensors: Tensors,
        residuals: Tensors,
        *,
        op: Op,
        compression: str | None,
        lane: int,
        async_op: bool,
    ) -> Work | Any:
        """Adds `residuals` to the inputs, and leaves this call's rounding errors in them."""
        return self._enter(
            self,
            "all_reduce",
            op,
            "direct",
            compression,
            0,
            lane,
            tensors,
            None,
            residuals,
            async_op,
        )

    def _choose(self, nbytes: int) -> str:
        """The algorithm that `auto` takes for an all-reduce on the host."""
        return self._host().choose(nbytes)

    def _abort(self, reason: str) -> None:
        """Fails the communicator on all ranks."""
        if self._paths.host is not None:
            self._paths.host.abort(f"gave up: {reason}")

    def _host(self) -> _core.Communicator:
        return self._paths.host or _refuse_closed()

    def _close(self, cause: BaseException | None) -> None:
        self._enter = _refuse_closed
        self._finalizer.detach()
        self._paths.close(cause)

    # The entry calls these two.

    def _check_options(
        self,
        collective: str,
        op: object,
        algorithm: object,
        compression: object,
        root: object,
        lane: object,
    ) -> _core.Request:
        if type(op) is dist.ReduceOp:  # isinstance() also accepts its members
            op = op.op  # type: ignore[attr-defined]
        if isinstance(op, dist.ReduceOp.RedOpType):
            op = _TORCH_OPS.get(op.name, str(op))
        algorithm = _options.check_choice("algorithm", algorithm, _options.ALGORITHMS)
        return _core.Request(
            collective,
            _options.check_choice("op", op, _options.OPS),
            algorithm,
            _options.check_compression(compression, algorithm) or "none",
            _options.check_integer("root", root, 0, self._world_size - 1),
            _options.check_integer("lane", lane, 0, self._lanes - 1),
        )

    def _run_on_gpu(
        self,
        device: int,
        request: _core.Request,
        output: object,
        shards: object,
        residual: object,
        async_op: bool,
    ) -> Work | None:
        paths = self._paths
        with self._gpu_set_up:
            if paths.gpu is None:
                from bucketline._gpu import GpuPath

                paths.gpu = GpuPath(
                    host=self._host(),
                    rank=self._rank,
                    hosts=self._hosts,
                    lanes=self._lanes,
                    timeout=self._timeout,
                    device=device,
                    exchange=self._board.exchange,
                )
                paths.gpu_device = device
        if device != paths.gpu_device:
            raise ValueError(f"this communicator serves cuda:{paths.gpu_device}; got cuda:{device}")
        return paths.gpu.run(request, output, shards, residual, async_op)
