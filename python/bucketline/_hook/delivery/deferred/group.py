"""The gradients that one all-gather brings, and what has been asked of them meanwhile.

While the group is pending, changes to its gradients and the optimizer's update are queued, and what
they will write is locked. The first use of any of it waits, runs the queue, and unlocks.
"""

import collections
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from bucketline import _streams
from bucketline._comm.context import Work, succeeds_by
from bucketline._errors import Error
from bucketline._hook.delivery.deferred import gpu, worker
from bucketline._hook.delivery.deferred.aliases import UsualCounts, are_aliased
from bucketline._hook.delivery.deferred.locks import Locks, with_storages
from bucketline._hook.delivery.deferred.norms import SharedNorms, Tensors
from bucketline._hook.delivery.deferred.placeholder import Placeholder
from bucketline._hook.delivery.deferred.torch_internals import TensorBase

# Times a wait with this cause and reach. It yields what to call when the gradients have arrived.
Waiting = Callable[[str | None, float], AbstractContextManager[Callable[[], None]]]


class PendingGroup(Locks):
    """It serves step after step. Its parameters are known by their positions."""

    works: Sequence[Work] = ()  # the all-gathers
    reach = 0.0  # the share of the step's late bytes that arrive no later than these
    is_pending = False
    _failure: Error | None = None

    def __init__(
        self,
        buckets: Sequence[dict[Any, torch.Tensor]],
        norms: SharedNorms,
        waiting: Waiting,
        abort: Callable[[str], None],
    ) -> None:
        """Each bucket gives its parameters' views of it."""
        super().__init__()
        self.norms, self._waiting, self._abort = norms, waiting, abort
        self.parameters: list[Any] = [each for bucket in buckets for each in bucket]
        self.received = [view for bucket in buckets for view in bucket.values()]
        self._neighbors = [len(bucket) - 1 for bucket in buckets for _ in bucket]
        self._templates = Placeholder.templates(self.received)
        self._dtype, self._device = self.received[0].dtype.to_real(), self.received[0].device
        self.known_norms: set[int] = set()  # where the shared norm holds
        self.updating: set[int] = set()
        self._queue: collections.deque[tuple[Callable[[], object], int]] = collections.deque()
        self._streams: set[_streams.Stream] = set()  # on which the queue's operands were made
        # Weak, so that `zero_grad` frees the memory as usual.
        self._placeholders: dict[int, weakref.ref[Placeholder]] = {}
        self._gradients: dict[int, weakref.ref[torch.Tensor]] = {}

    def replace_gradients(self, usual: UsualCounts, versions: dict[int, int]) -> bool:
        """In the worker, after DDP has written them. Returns whether one has an alias.

        If no rank has used a parameter, DDP leaves its gradient with the version in `versions`.
        """
        gradients = {
            at: gradient
            for at, each in enumerate(self.parameters)
            if (gradient := each.grad) is not None
            and (versions.get(id(each)) != gradient._version or self._is_received(at, gradient))
        }
        has_alias = any(type(each) is not torch.Tensor for each in gradients.values()) or any(
            are_aliased(
                gradients.values(), (usual.of_gradient(self._neighbors[at]) for at in gradients)
            )
        )
        for at, gradient in gradients.items():
            placeholder = Placeholder.install(self.parameters[at], self._templates[at], self, at)
            self._placeholders[at], self._gradients[at] = (
                weakref.ref(placeholder),
                weakref.ref(gradient),
            )
        self.lock(with_storages(list(gradients.values())), holds=False)
        self.known_norms = set(gradients)
        self._streams |= gpu.current_streams(self._device)
        return has_alias

    def has_placeholder(self, at: int) -> bool:
        """Whether the user has left it in `.grad`."""
        gradient = self.parameters[at].grad
        return type(gradient) is Placeholder and gradient.source is self and gradient.position == at

    def norms_of(self, positions: list[int], dtype: torch.dtype | None) -> Tensors:
        if not self.norms.may_answer or not self.known_norms.issuperset(positions):
            self.settle("taking a norm that the ranks do not share")
            return list(torch._foreach_norm(self._arrived(positions), 2, dtype=dtype))
        arrived = None if self.is_pending else self._arrived(positions)
        return self.norms.answer(positions, (dtype or self._dtype).to_real(), arrived)

    def flag_overflow(self, positions: list[int], found_inf: torch.Tensor) -> torch.Tensor:
        """Returns the flag for torch's own check, which may run after the scaler has moved on."""
        # The square of a finite float64 can overflow, which no wider type would show.
        if self._dtype == torch.float64 or not self.known_norms.issuperset(positions):
            self.settle("checking these gradients for overflow")
        if not self.is_pending:
            return found_inf
        found_inf.masked_fill_(~self.norms.are_finite(positions), 1)
        return torch.zeros_like(found_inf)

    def change(self, positions: list[int], run: Callable[..., Any], factor: Any) -> None:
        """If it multiplies the gradients by a `factor`, their norms stay known."""
        if is_scaling := factor is not None and self.known_norms.issuperset(positions):
            self.norms.scale(positions, factor)
        else:
            self.known_norms.difference_update(positions)
        if self.is_pending:
            self.queue(lambda: run([self.received[at] for at in positions]))
            if not self.works:  # another thread has begun to run the queue
                self.settle(None)
        elif is_scaling:
            self.norms.rescale_local(positions, self._arrived(positions), run)
        else:
            run(self._arrived(positions))

    def queue(self, run: Callable[[], object], scratch_bytes: int = 0) -> None:
        self._queue.append((run, scratch_bytes))
        self._streams |= gpu.current_streams(self._device)

    def before_use(self, locked: Any) -> None:
        is_parameter = any(each is locked for each in self.parameters)
        self.settle("using a parameter" if is_parameter else "using a gradient or optimizer state")
        self.unlock([locked])

    def settle(self, cause: str | None) -> None:
        """One rank may do this alone. `cause` is for the report."""

        def wait_and_run() -> None:
            for work in self.works:
                work.wait()
            on_arrival()
            self._run_queue()

        if self.is_pending or self._queue:
            gpu.refuse_capture(self._device)
            with self._waiting(cause, self.reach) as on_arrival:
                worker.run(wait_and_run, self._device)

    def settle_on_arrival(self, works: Sequence[Work]) -> None:
        """For a background thread, which does nothing if it finds the group in a later step."""
        for work in works:
            work.wait()
        worker.run(lambda: self._run_queue() if works and self.works is works else None)

    def release(self, positions: Iterable[int] | None = None) -> None:
        """Leaves ordinary gradients there, or everywhere. The group must have settled."""
        for at in self._placeholders.keys() & (
            self._placeholders if positions is None else positions
        ):
            if (placeholder := self._placeholders[at]()) is not None:
                if self.has_placeholder(at):
                    self.parameters[at].grad = placeholder.gradient
                placeholder.source = None
            self.known_norms.discard(at)
            del self._placeholders[at], self._gradients[at]

    def unlock_all(self) -> None:
        super().unlock_all()
        alive = [
            each for reference in self._gradients.values() if (each := reference()) is not None
        ]
        self.unlock(with_storages(alive))

    def drop_unless_arrived(self) -> int:
        """After the job has failed. Returns the number of updates that are lost."""
        if all(succeeds_by(work, 0) for work in self.works):
            return 0
        lost = len(self.updating)
        self.works, self.is_pending, self.updating = (), False, set()
        self._queue.clear()
        self.unlock_all()
        for at in filter(self.has_placeholder, self._placeholders):
            self.parameters[at].grad = None
        self.release()
        return lost

    def _run_queue(self) -> None:
        """In the worker, after the wait for the all-gathers."""
        if self._failure is not None:
            raise self._failure
        if not self.is_pending and not self._queue:
            return  # another thread came first
        self.works = ()
        with gpu.in_order(self._device, self._streams):
            while self._queue:
                self._run(*self._queue[0])
                self._queue.popleft()
            self._fill_gradients()
        self.unlock_all()
        self.is_pending, self.updating, self._streams = False, set(), set()

    def _run(self, run: Callable[[], object], scratch_bytes: int) -> None:
        # If memory is short, this raises before anything has changed, and the next use tries again.
        torch.empty(scratch_bytes, dtype=torch.uint8, device=self._device)
        try:
            run()
        except BaseException as error:
            reason = f"{type(error).__name__} in the middle of a deferred update: {error}"
            self._failure = Error(
                f"{reason}. These weights are spoilt; restart from the last checkpoint"
            )
            self._abort(reason)
            raise self._failure from error

    def _fill_gradients(self) -> None:
        """Those that anybody still holds get their values."""
        for at, reference in self._gradients.items():
            if (gradient := reference()) is None:
                continue
            if not self._is_received(at, gradient):
                TensorBase.detach(gradient).copy_(self.received[at])
            if (placeholder := self._placeholders[at]()) is not None:
                placeholder.give_memory(TensorBase.detach(gradient))
        if known := list(self.known_norms):
            self.norms.remember_local(known, [self.received[at] for at in known])

    def _is_received(self, at: int, gradient: torch.Tensor) -> bool:
        """As under `gradient_as_bucket_view`."""
        return bool(TensorBase.data_ptr(gradient) == self.received[at].data_ptr())

    def _arrived(self, positions: list[int]) -> Tensors:
        return [self._gradients[at]() for at in positions]  # type: ignore[misc]
