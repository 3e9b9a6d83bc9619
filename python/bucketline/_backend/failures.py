"""Makes the groups of a process agree on who failed."""

import torch.distributed as dist

from bucketline._comm.context import Relay
from bucketline._errors import Error, PeerError

# Passes a verdict on to every other group that has the rank at fault.
RELAY = Relay()


def first_cause(error: Error) -> Error:
    """A group without the dead rank sees only that a survivor left. The default group knows why."""
    context = getattr(dist.group.WORLD, "context", None)
    if isinstance(error, PeerError) and context is not None:
        try:
            context.raise_known_failure()
        except Error as earlier:
            if isinstance(earlier, PeerError):
                return earlier
    return error
