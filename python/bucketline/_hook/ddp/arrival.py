"""A bucket as DDP hands it over, and when a hook may block.

DDP waits for the futures once it has handed over every bucket. From autograd it does that in a
callback at the end of the pass, and otherwise at once: for a rank that has joined, and in
static_graph's first pass. A hook that blocks any earlier can deadlock with a collective that the
rest of the pass makes.

Several modules can end in one pass, in an order that differs by rank. So each hook has started all
its calls when its last bucket returns, and the hooks then take turns in an order that all ranks
share.
"""

import collections
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket
from torch.autograd import Variable

from bucketline import _streams

_FUTURES_AT_ONCE = 32

# A hook's place in that order: a number that grows as hooks connect. Those that have yet to connect
# have 0, and go by their process group's name.
Turn = tuple[int, str]


class HeldFuture(torch.futures.Future[torch.Tensor]):
    """A future that the training thread itself completes, and so must never block on."""

    def __init__(self, device: torch.device, finish: Callable[[], None] | None = None) -> None:
        super().__init__(devices=_streams.devices_of_future(device))
        self._device = device
        self._followers: list[tuple[Callable[[Any], Any], HeldFuture]] = []
        self.finish = finish  # completes it now, if that is possible

    def complete(self, result: Any) -> None:
        self.set_result(result)
        followers, self._followers, self.finish = self._followers, [], None
        for callback, follower in followers:
            follower.complete(callback(self))

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        if self.done():
            return super().then(callback)
        self._followers.append((callback, HeldFuture(self._device, self.finish)))
        return self._followers[-1][1]

    def wait(self) -> torch.Tensor:
        if self.finish is not None:
            self.finish()
        if not self.done():
            raise RuntimeError(
                "comm_hook completes its futures together, after the last bucket, so waiting for "
                "an earlier one would never end; chain on it with then()"
            )
        return super().wait()


class _StandingFuture(HeldFuture):
    """Holds a buffer that is averaged in place, and serves in every step."""

    def __init__(self, buffer: torch.Tensor) -> None:
        super().__init__(torch.device("cpu"))
        self.set_result(buffer)

    def complete(self, result: Any) -> None:
        """DDP waits for the first bucket's future before it looks at this one."""


_SPARE_FUTURES: dict[torch.device, list[HeldFuture]] = collections.defaultdict(list)


def _new_future(device: torch.device) -> HeldFuture:
    """Between two layers the caches are cold, so futures cost less when made in a row."""
    try:
        return _SPARE_FUTURES[device].pop()
    except IndexError:
        _SPARE_FUTURES[device] += [HeldFuture(device) for _ in range(_FUTURES_AT_ONCE)]
        return HeldFuture(device)


class _Once:
    __slots__ = ("_action",)

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action

    def __call__(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()


class _Finishers:
    """What the hooks have left for the end of one backward pass."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Turn, Callable[[], None]]] = []

    def run(self) -> None:
        waiting, self.waiting = self.waiting, []
        for _, finish in sorted(waiting, key=operator.itemgetter(0)):
            finish()


# By graph task. Only its queued callback keeps an entry alive, so a pass that dies leaves none.
_FINISHERS: weakref.WeakValueDictionary[int, _Finishers] = weakref.WeakValueDictionary()


def finish_other_modules() -> None:
    """For a hook that has to block at once. Other ranks may be waiting for those modules first."""
    if (finishers := _FINISHERS.get(torch._C._current_graph_task_id())) is not None:
        finishers.run()


class Arrival:
    __slots__ = ("buffer", "future", "has_standing_future", "index", "is_last", "key", "parameters")

    def __init__(self, bucket: GradBucket) -> None:
        buffer = bucket.buffer()
        self.buffer = buffer.detach() if buffer.requires_grad else buffer
        self.parameters = bucket.parameters()
        self.key = tuple(map(id, self.parameters))
        # In static_graph's first pass every bucket has index 0, and only a lone one is the last.
        self.index, self.is_last = bucket.index(), bucket.is_last()
        self.future = _new_future(buffer.device)
        self.has_standing_future = False

    def before_ddp_waits(self, finish: Callable[[], None], turn: Turn) -> None:
        """For the last bucket: calls `finish` once, as late as it can be."""
        if not is_autograd_running():
            finish_other_modules()
            finish()
            return
        self.future.finish = _Once(finish)
        finishers = _FINISHERS.setdefault(torch._C._current_graph_task_id(), _Finishers())
        finishers.waiting.append((turn, self.future.finish))
        # DDP queues its own callback after the hook has returned.
        at_end_of_backward(finishers.run)


class KnownArrivals:
    """Spares a bucket that has come before the reading of its parameters, and a new future."""

    def __init__(self) -> None:
        self._by_index: dict[int, Arrival] = {}

    def find(self, bucket: GradBucket) -> Arrival | None:
        known = self._by_index.get(bucket.index())
        if known is None or known.buffer is not bucket.buffer():
            return None
        if not known.has_standing_future:
            known.future = _new_future(known.buffer.device)
        return known

    def add(self, arrival: Arrival, ddp: torch.nn.Module, *, is_in_place: bool) -> None:
        """`is_in_place` if the result is the bucket's own buffer, and only DDP sees the future."""
        if not self._by_index:
            weakref.finalize(ddp, self._by_index.clear)
        self._by_index[arrival.index] = arrival
        if is_in_place and arrival.index > 0 and not arrival.is_last:
            arrival.future, arrival.has_standing_future = _StandingFuture(arrival.buffer), True


def is_autograd_running() -> bool:
    """Whether the hook is being called because a gradient has just become ready."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def is_in_backward() -> bool:
    """Also in a callback at its end. False on a rank that ran out of inputs under `join()`."""
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    Variable._execution_engine.queue_callback(callback)
