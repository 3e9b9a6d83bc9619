"""The gradients that one all-gather brings, and what has been asked of them meanwhile.

While the group is pending, changes to its gradients and the optimizer's update are queued, and what
they will write is locked. The first use of any of it waits, runs the queue, and unlocks.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from bucketline._comm.context import Work, succeeds_by
from bucketline._errors import Error
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.delivery.deferred import gpu, worker
from bucketline._hook.delivery.deferred.aliases import UsualCounts, has_alias, with_storages
from bucketline._hook.delivery.deferred.locks import Locks
from bucketline._hook.delivery.deferred.norms import OwnShare, SharedNorms, Tensors
from bucketline._hook.delivery.deferred.placeholder import Placeholder
from bucketline._hook.delivery.deferred.torch_internals import TensorBase


class Step(Protocol):
    def waiting(
        self, cause: str | None, reach: float
    ) -> AbstractContextManager[Callable[[], None]]: ...
    def abort(self, reason: str) -> None: ...


class GroupLayout:
    """What a group keeps from step to step. Its parameters are known by their positions."""

    def __init__(self, buckets: Layout, buffers: Tensors, own: Iterable[tuple[int, int]]) -> None:
        pairs = list(zip(buckets, buffers, strict=True))
        self.buffers = buffers
        self.parameters: list[Any] = [each for bucket in buckets for each in bucket.parameters]
        self.received = [view for bucket, buffer in pairs for _, view in bucket.views(buffer)]
        self.neighbors = [len(bucket.key) - 1 for bucket in buckets for _ in bucket.key]
        self.share = OwnShare([each for b, buffer in pairs for each in b.slices(buffer)], own)
        self.templates = Placeholder.templates(self.received)
        self.locks = Locks(lambda _: None)


class PendingGroup:
    """One step's. `reach` is the share of the step's late bytes that arrive no later than its."""

    is_pending = True
    _failure: Error | None = None

    def __init__(
        self, layout: GroupLayout, works: list[Work], norms: SharedNorms, step: Step, reach: float
    ) -> None:
        self._layout, self._works, self._step, self._reach = layout, works, step, reach
        self.parameters, self.received, self.norms = layout.parameters, layout.received, norms
        self.locks, layout.locks.before_use = layout.locks, self._before_use
        self._dtype, self._device = self.received[0].dtype.to_real(), self.received[0].device
        self.updating: set[int] = set()
        self._queue: collections.deque[tuple[Callable[[], object], int]] = collections.deque()
        self._streams = gpu.current_streams(self._device)  # that have made the queue's operands
        self._versions: dict[int, int] = {}
        self._set_aside: list[tuple[torch.Tensor, torch.Tensor]] = []  # parameters and gradients
        # Weak, so that `zero_grad` frees the memory as usual.
        self._gradients: dict[int, weakref.ref[Any]] = {}
        self._placeholders: list[weakref.ref[Placeholder]] = []

    def before_ddp_writes(self, *, may_skip: bool) -> None:
        """DDP is about to copy its buckets, which lack the averages, to the gradients."""
        for at, each in enumerate(self.parameters):
            if (gradient := each.grad) is None:
                continue
            if may_skip:  # if no rank has used the parameter, the gradient keeps this version
                self._versions[at] = gradient._version
            elif type(gradient) is torch.Tensor and not self._is_received(at, gradient):
                self._set_aside.append((each, gradient))
                each.grad = self.received[at]  # torch skips a copy onto itself

    def replace_gradients(self, usual: UsualCounts) -> bool:
        """In the worker, after DDP has written them. Returns whether one has an alias."""
        while self._set_aside:
            parameter, gradient = self._set_aside.pop()
            parameter.grad = gradient
        by_position = {
            at: gradient
            for at, each in enumerate(self.parameters)
            if (gradient := each.grad) is not None
            and (self._versions.get(at) != gradient._version or self._is_received(at, gradient))
        }
        gradients = list(by_position.values())
        in_bucket = (usual.per_neighbor * self._layout.neighbors[at] for at in by_position)
        are_plain = set(map(type, gradients)) <= {torch.Tensor}
        is_aliased = not are_plain or has_alias(gradients, usual.gradient, in_bucket)
        self._gradients = dict(zip(by_position, map(weakref.ref, gradients), strict=True))
        for at in by_position:
            placeholder = Placeholder.install(self, at, self._layout.templates[at])
            self._placeholders.append(weakref.ref(placeholder))
        self.locks.lock(with_storages(gradients), holds=False)
        self.norms.known.update(by_position)
        self._streams |= gpu.current_streams(self._device)
        return is_aliased

    def installed(self) -> dict[int, torch.Tensor]:
        """The real gradients whose placeholders the user has left in `.grad`."""
        return {
            at: gradient.gradient
            for at, each in enumerate(self.parameters)
            if type(gradient := each.grad) is Placeholder
            and gradient.source is self
            and gradient.position == at
        }

    def norms_of(self, positions: list[int], dtype: torch.dtype | None) -> Tensors:
        if not self.norms.may_answer or not self.norms.known.issuperset(positions):
            self.settle("taking a norm that the ranks do not share")
            return list(torch._foreach_norm(self._arrived(positions), 2, dtype=dtype))
        arrived = None if self.is_pending else self._arrived(positions)
        return self.norms.answer(positions, (dtype or self._dtype).to_real(), arrived)

    def flag_overflow(self, positions: list[int], found_inf: torch.Tensor) -> torch.Tensor:
        """Returns the flag for torch's own check, which may run after the scaler has moved on."""
        # The square of a finite float64 can overflow, which no wider type would show.
        if self._dtype == torch.float64 or not self.norms.known.issuperset(positions):
            self.settle("checking these gradients for overflow")
        if not self.is_pending:
            return found_inf
        found_inf.masked_fill_(~self.norms.are_finite(positions), 1)
        return torch.zeros_like(found_inf)

    def change(self, positions: list[int], run: Callable[..., Any], factor: Any) -> None:
        """If it multiplies the gradients by a `factor`, their norms stay known."""
        if is_scaling := factor is not None and self.norms.known.issuperset(positions):
            self.norms.scale(positions, factor)
        else:
            self.norms.known.difference_update(positions)
        if self.is_pending:
            self.queue(lambda: run([self.received[at] for at in positions]))
            if not self._works:  # another thread has begun to run the queue
                self.settle(None)
        elif is_scaling:
            self.norms.rescale_local(positions, self._arrived(positions), run)
        else:
            run(self._arrived(positions))

    def queue(self, run: Callable[[], object], scratch_bytes: int = 0) -> None:
        self._queue.append((run, scratch_bytes))
        self._streams |= gpu.current_streams(self._device)

    def settle(self, cause: str | None) -> None:
        """One rank may do this alone. `cause` is for the report."""
        if self.is_pending or self._queue:
            gpu.refuse_capture(self._device)
            with self._step.waiting(cause, self._reach) as on_arrival:
                self.wait_and_run(on_arrival)

    def wait_and_run(self, on_arrival: Callable[[], None] = lambda: None) -> None:
        worker.run(functools.partial(self._run_queue, on_arrival), self._device, self._works)

    def release(self) -> None:
        """Puts the real gradients back, unless their shared norms hold. It must have settled."""
        for at, gradient in self.installed().items():
            if at not in self.norms.known:
                self.parameters[at].grad = gradient
        self.give_memory()

    def give_memory(self) -> None:
        """To the placeholders that anybody still holds. It must have settled."""
        if alive := _alive(self._placeholders):
            worker.run(lambda: list(map(Placeholder.give_memory, alive)))
        self._placeholders = []

    def drop_unless_arrived(self) -> int:
        """In the worker, after the job has failed. Returns the number of updates that are lost."""
        if all(succeeds_by(work, 0) for work in self._works):
            return 0
        lost = len(self.updating)
        self._queue.clear()
        self._end()
        for at in self.installed():
            self.parameters[at].grad = None
        self.norms.known.clear()
        return lost

    def _before_use(self, locked: Any) -> None:
        is_parameter = any(each is locked for each in self.parameters)
        self.settle("using a parameter" if is_parameter else "using a gradient or optimizer state")

    def _run_queue(self, on_arrival: Callable[[], None]) -> None:
        on_arrival()
        if self._failure is not None:
            raise self._failure
        if not self.is_pending and not self._queue:
            return  # another thread came first
        self._works = []
        with gpu.in_order(self._device, self._streams):
            while self._queue:
                self._run(*self._queue[0])
                self._queue.popleft()
            for at, reference in self._gradients.items():
                if (gradient := reference()) is not None and not self._is_received(at, gradient):
                    TensorBase.detach(gradient).copy_(self.received[at])
            self.norms.remember_local(self.received)
        self._end()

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
            self._step.abort(reason)
            raise self._failure from error

    def _end(self) -> None:
        self.locks.unlock_all()
        self.locks.unlock(with_storages(_alive(self._gradients.values())))
        self._works, self.is_pending, self.updating = [], False, set()

    def _is_received(self, at: int, gradient: torch.Tensor) -> bool:
        """As under `gradient_as_bucket_view`."""
        return bool(TensorBase.data_ptr(gradient) == self.received[at].data_ptr())

    def _arrived(self, positions: list[int]) -> Tensors:
        return _alive([self._gradients[at] for at in positions])


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]
