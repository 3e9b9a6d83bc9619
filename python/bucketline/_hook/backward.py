"""The buckets of one backward pass, held back until all have been reduced."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from bucketline._comm.context import Work
from bucketline._hook.background import Background
from bucketline._hook.control import AsyncResult
from bucketline._hook.ddp.buckets import HeldFuture, ReadyBucket
from bucketline._hook.ddp.layout import BucketLayout
from bucketline._hook.record.recorder import StepRecord
from bucketline._planning import Group


class Halved(NamedTuple):
    """A group that has been reduce-scattered, in one call or in several."""

    group: Group
    calls: list[list[torch.Tensor]]
    early: int  # so many of the first calls have been gathered too
    works: list[Work]

    @property
    def late_bytes(self) -> int:
        return sum(tensor.nbytes for call in self.calls[self.early :] for tensor in call)


@dataclass(eq=False, kw_only=True, slots=True)
class Backward:
    step: StepRecord
    is_active: bool  # false on a rank that has joined
    scale: float  # the loss scale
    active: AsyncResult | None  # under join(divide_by_initial_world_size=False)
    defers: bool  # whether the plan's deferred groups go in halves
    follows_layout: bool = True  # the buckets so far are those of the last pass
    is_numbered: bool = True  # DDP tells which bucket is the last
    received: int = 0  # buckets
    last_received_at: float = 0.0
    is_awaited_soon: bool = False  # true of the calls that start from now on
    parameter_ids: set[int] = field(default_factory=set)

    # These five are by dense bucket.
    layout: list[BucketLayout] = field(default_factory=list)
    buffers: list[torch.Tensor] = field(default_factory=list)  # DDP's
    outgoing: list[torch.Tensor] = field(default_factory=list)  # the same, or their copies
    futures: dict[int, HeldFuture] = field(default_factory=dict)  # those not yet completed
    sent: set[int] = field(default_factory=set)

    halved: list[Halved] = field(default_factory=list)
    sparse: list[ReadyBucket] = field(default_factory=list)
    background: Background[Any] | None = None  # starts calls that depend on the results of others

    @property
    def halved_buckets(self) -> set[int]:
        return {index for each in self.halved for index in each.group.buckets}

    def active_share(self) -> float:
        return 1.0 if self.active is None else self.active.result()[0]

    def complete(
        self,
        result_of: Callable[[int], torch.Tensor],
        factor: float = 1.0,
        unscaled: Container[int] = (),
    ) -> None:
        """Completes the held futures. On a GPU the current stream must follow the last write."""
        for index, future in self.futures.items():
            result = result_of(index)
            future.complete(result if factor == 1 or index in unscaled else result.mul_(factor))
        for bucket in self.sparse:
            assert bucket.sparse_work is not None
            bucket.sparse_work.wait()
            bucket.future.complete(bucket.buffer if factor == 1 else bucket.buffer.mul_(factor))
        self.futures.clear()
        self.sparse.clear()
