"""The gradients that one all-gather brings, and what has been asked of them meanwhile.

While the group is pending, its parameters, gradients and optimizer state are locked, and changes
are noted. The first use of any of them waits, runs the changes in order, and unlocks.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from bucketline import _streams
from bucketline._comm.context import Work, succeeds_by
from bucketline._errors import Error
from bucketline._hook.delivery.deferred import worker
from bucketline._hook.delivery.deferred.aliases import Usual, is_aliased
from bucketline._hook.delivery.deferred.gradient import PendingGradient
from bucketline._hook.delivery.deferred.locks import Locks

_Members = Sequence[PendingGradient]


class Supervisor(Protocol):
    streams: list[_streams.Stream]  # all that have used a pending tensor

    def waiting(
        self, cause: str | None, reach: float
    ) -> contextlib.AbstractContextManager[Callable[[], None]]: ...

    def give_up(self, error: BaseException) -> Error: ...


class _Noted(NamedTuple):
    run: Callable[[], object]
    stream: _streams.Stream | None
    scratch_bytes: int


class PendingGroup(Locks):
    """It serves step after step."""

    works: Sequence[Work] = ()
    squares: torch.Tensor  # of each gradient's norm, as it will be after what has been noted
    reach = 0.0  # the share of the step's late bytes that arrive no later than these
    is_pending = False
    failure: Error | None = None

    def __init__(
        self, supervisor: Supervisor, buckets: Iterable[dict[Any, Any]], *, answers_norms: bool
    ) -> None:
        """Each bucket gives its parameters' views of it."""
        super().__init__()
        self._supervisor, self.answers_norms = supervisor, answers_norms
        self.members: dict[int, PendingGradient] = {}
        for bucket in buckets:
            for parameter, view in bucket.items():
                each = PendingGradient(parameter, view, self, len(self.members))
                self.members[id(parameter)], each.neighbours = each, len(bucket) - 1
        self._dtype, self._device = view.dtype.to_real(), view.device
        self._noted: collections.deque[_Noted] = collections.deque()
        self._has_locked_gradients = False
        self._end: _streams.Event | None = None  # of the last change on a GPU

    def begin(self) -> None:
        self._stream, self.is_pending = self._current_stream(), True

    def replace_gradients(self, usual: Usual, versions: dict[int, int]) -> bool:
        """In the worker, after DDP has written them. Returns whether one has an alias.

        If no rank has used a parameter, DDP leaves its gradient with the version in `versions`.
        """
        has_alias, to_lock = False, list[Any]()
        for key, each in self.members.items():
            if (gradient := each.parameter.grad) is None or (
                versions.get(key) == gradient._version
                and gradient.data_ptr() != each.received.data_ptr()
            ):
                continue
            storage, counts = gradient.untyped_storage(), usual.of_gradient(each.neighbours)
            has_alias |= type(gradient) is not torch.Tensor or is_aliased(gradient, storage, counts)
            each.replace(gradient, storage)
            to_lock += (gradient, storage)
        self.lock(*to_lock, holds=False)  # only now, since gradients may share a storage
        self._has_locked_gradients = True
        return has_alias

    def before_use(self, locked: Any) -> None:
        is_parameter = id(locked) in self.members
        self.settle("using a parameter" if is_parameter else "using a gradient or optimizer state")
        self._follow_changes()
        self.unlock(locked)
        if isinstance(locked, torch.Tensor):
            self.unlock(locked.untyped_storage())

    def norms(self, dtype: torch.dtype | None) -> Sequence[torch.Tensor]:
        """The sum overflows where torch's own would."""
        dtype = (dtype or self._dtype).to_real()
        return self.squares.to(torch.promote_types(dtype, torch.float32)).sqrt().to(dtype).unbind()

    def check_finite(self, members: _Members, found_inf: torch.Tensor) -> torch.Tensor:
        """Returns the flag for torch's own check, which may run after the scaler has moved on."""
        # The square of a finite float64 can overflow, which no wider type would show.
        if self._dtype == torch.float64 or not all(each.shares_norm for each in members):
            self.settle("checking these gradients for overflow")
        if not self.is_pending:
            return found_inf
        found_inf.masked_fill_(~torch.cat(self._squares_of(members)).isfinite().all(), 1)
        return torch.zeros_like(found_inf)

    def change(self, members: _Members, change: Callable[..., object], factor: Any = None) -> None:
        """If it multiplies them by a `factor`, their norms stay known."""
        if factor is None:
            for each in members:
                each.shares_norm = False
        else:
            wide = factor.double() if isinstance(factor, torch.Tensor) else factor
            torch._foreach_mul_(self._squares_of(members), wide * wide)
        self.note(lambda: change([each.values for each in members]), self._current_stream())
        if not self.is_pending:
            self.settle(None)

    def note(
        self, run: Callable[[], object], stream: _streams.Stream | None, scratch_bytes: int = 0
    ) -> None:
        self._noted.append(_Noted(run, stream, scratch_bytes))

    def settle(self, cause: str | None) -> None:
        """One rank may do this alone. `cause` is for the report."""
        if self.is_pending or self._noted:
            with self._supervisor.waiting(cause, self.reach) as on_arrival:
                worker.run(lambda: self._settle(on_arrival))

    def finish(self, cause: str | None) -> None:
        """Settles, and unlocks on a GPU too."""
        self.settle(cause)
        self._follow_changes()
        self.unlock_all()

    def drop_unless_arrived(self) -> int:
        """After the job has failed. Returns the number of updates that are lost."""
        if all(succeeds_by(work, 0) for work in self.works):
            return 0
        lost = sum(each.is_updating for each in self.members.values())
        self.works, self.is_pending = (), False
        self._noted.clear()
        self.unlock_all()
        for each in self.members.values():
            if each.is_in_place:
                each.parameter.grad = None
            each.release()
        return lost

    def _settle(self, on_arrival: Callable[[], None]) -> None:
        if self.failure is not None:
            raise self.failure
        if not self.is_pending and not self._noted:
            return  # another thread came first
        with self._on(self._stream):
            for work in self.works:
                work.wait()
            on_arrival()
            for each in self.members.values():
                each.before_changes(has_just_arrived=bool(self.works))
            self.works = ()
        while self._noted:
            with self._on(self._noted[0].stream):
                self._run(self._noted[0])
            self._noted.popleft()
        with self._on(self._stream):
            for each in self.members.values():
                each.after_changes()
            if self._stream is not None:
                self._end = end = _streams.mark(self._device)
                for stream in self._supervisor.streams:
                    stream.wait_event(end)
        self.is_pending, self._has_locked_gradients = False, True
        # On a GPU each tensor stays locked until its own first use, whose stream has to wait too.
        if self._stream is None:
            self.unlock_all()

    def _run(self, noted: _Noted) -> None:
        # If memory is short, this raises before anything has changed, and the next use tries again.
        torch.empty(noted.scratch_bytes, dtype=torch.uint8, device=self._device)
        try:
            noted.run()
        except BaseException as error:
            self.failure = self._supervisor.give_up(error)
            raise self.failure from error

    @contextlib.contextmanager
    def _on(self, stream: _streams.Stream | None) -> Iterator[None]:
        """Each change runs on the stream on which it was asked for, after the one before."""
        if stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        with contextlib.nullcontext() if stream is None else _streams.using(stream):
            yield

    def _current_stream(self) -> _streams.Stream | None:
        return _streams.current(self._device) if _streams.is_gpu(self._device) else None

    def _follow_changes(self) -> None:
        if self._end is not None and (stream := _streams.current(self._device)) != self._stream:
            stream.wait_event(self._end)
            if stream not in self._supervisor.streams:
                self._supervisor.streams.append(stream)

    def _squares_of(self, members: _Members) -> list[torch.Tensor]:
        """Views, since a list of indices would have to be copied to the GPU."""
        if len(members) == len(self.members):
            return [self.squares]
        return [self.squares.narrow(0, each.index, 1) for each in members]

    def unlock_all(self) -> None:
        super().unlock_all()
        if self._has_locked_gradients:
            for each in self.members.values():
                self.unlock(each.gradient(), each.storage())
            self._has_locked_gradients = False
