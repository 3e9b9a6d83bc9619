"""Where in a backward pass the hook is being called, and callbacks for the pass's end.

DDP waits for the futures once it has handed over every bucket. From autograd it does that in a
callback at the end of the pass. It waits at once on a rank that has joined, and in static_graph's
first pass. A hook that blocks any earlier can deadlock with a collective in the rest of the pass.
"""

import operator
import weakref
from collections.abc import Callable

import torch
from torch.autograd import Variable

# Where a hook's callback runs among those of other modules. It is the same on all ranks.
Order = tuple[int, str]


class _OrderedCallbacks:
    def __init__(self) -> None:
        self.waiting: list[tuple[Order, Callable[[], None]]] = []

    def run(self) -> None:
        waiting, self.waiting = self.waiting, []
        for _, callback in sorted(waiting, key=operator.itemgetter(0)):
            callback()


# By graph task. Only its queued callback keeps an entry alive, so a pass that dies leaves none.
_CALLBACKS: weakref.WeakValueDictionary[int, _OrderedCallbacks] = weakref.WeakValueDictionary()


def is_accumulating_gradient() -> bool:
    """Whether the hook is being called because a gradient has just become ready."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def is_in_backward() -> bool:
    """Also in a callback at its end. False on a rank that ran out of inputs under `join()`."""
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    Variable._execution_engine.queue_callback(callback)


def after_ddp_has_finished(callback: Callable[[], None]) -> None:
    """DDP may have yet to queue its own callback, so one that is queued now could precede it."""
    at_end_of_backward(lambda: at_end_of_backward(callback))


def before_ddp_waits(callback: Callable[[], None], order: Order) -> None:
    """For the last bucket: calls `callback` as late as possible.

    Several modules can end in one pass, in an order that differs by rank. A GPU's calls must be
    launched alike on all ranks, so the callbacks run by `order`.
    """
    if not is_accumulating_gradient():
        finish_other_modules()
        callback()
        return
    callbacks = _CALLBACKS.setdefault(torch._C._current_graph_task_id(), _OrderedCallbacks())
    callbacks.waiting.append((order, callback))
    at_end_of_backward(callbacks.run)  # DDP queues its own after the hook has returned


def finish_other_modules() -> None:
    """For a hook that has to block at once. Other ranks may be waiting for those modules first."""
    if (callbacks := _CALLBACKS.get(torch._C._current_graph_task_id())) is not None:
        callbacks.run()
