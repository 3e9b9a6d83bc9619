"""When the averaged gradients reach the optimizer."""

import torch

from bucketline._hook.backward import Backward
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.ddp.layout import Layout

NO_GAIN = "deferring would not shorten the step"


class Delivery:
    """The defaults are those of a delivery that keeps nothing from step to step."""

    @property
    def may_defer(self) -> bool:
        """Whether the plan's deferred groups may go in halves. All ranks answer alike."""
        return False

    @property
    def reason_not_to_defer(self) -> str | None:
        """What keeps it from deferring, for the report."""
        return None

    @property
    def has_raised(self) -> bool:
        """Whether it has raised a failure of the communicator in the user's own code."""
        return False

    def end_sending(self, backward: Backward) -> None:
        """Starts any further calls, or a `Background` for them. Must not wait for other ranks."""

    def deliver(self, backward: Backward) -> None:
        """Completes the held futures, whose buckets have all been sent. It may block.

        That happens once in a pass, or where DDP does not number its buckets, after each.
        """
        raise NotImplementedError

    def staleness(self, step: int) -> int:
        """By how many steps this one's gradients come late."""
        return 0

    def begin_forward(self, *, is_profiling: bool) -> None:
        """Called for every forward pass, also for one without gradients."""

    def end_forward(self, output: object) -> None:
        """`output` is what the model returned."""

    def begin_step(self, *, is_profiling: bool) -> None:
        """Called before a step's first bucket, so it may wait only for earlier steps."""

    def outgoing(self, backward: Backward) -> torch.Tensor:
        """What to send for the bucket that has just arrived."""
        return backward.buffers[-1]

    def end_step(self, backward: Backward) -> None:
        """Everything is delivered. It must not wait for other ranks."""

    def adopt(self, layout: Layout) -> None:
        """DDP has other buckets from this step on."""

    def flush(self) -> None:
        """Finishes the last step's deferred work. No call is in flight."""

    def salvage(self) -> None:
        """The communicator has failed. Leaves the user's objects fit to be saved."""

    def save(self, saved: Checkpoint, deadline: float) -> Checkpoint:
        """Adds its own state, and changes nothing. It waits for other ranks until `deadline`."""
        return saved

    def load(self, saved: Checkpoint) -> None:
        """Starts over from a checkpoint."""

    def close(self) -> None:
        """Removes its hooks from the user's objects."""
