"""Each step gets its own gradients, as under stock DDP."""

from bucketline._hook.backward import Backward
from bucketline._hook.delivery import Delivery
from bucketline._hook.sender import Sender


class Synchronous(Delivery):
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def deliver(self, backward: Backward) -> None:
        self._sender.wait()
        backward.complete(backward.buffers.__getitem__, 1 / backward.active_share())
