"""What one rank computes in a training step. Times are in seconds throughout this package."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property

from bucketline._options import check_at_least

# The bytes of one real number; a complex element holds two.
NUMBER_BYTES = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex32": 2,
    "complex64": 4,
    "complex128": 8,
}


@dataclass(frozen=True)
class Parameter:
    name: str
    bytes: int
    # How long before its bucket its gradient is ready, if that was measured.
    early: float | None = field(default=None, compare=False)
    # What the lossless codec makes of one rank's gradient, if that was measured.
    packed: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_at_least("bytes", self.bytes)
        if self.packed is not None:
            check_at_least("the packed bytes", self.packed)
        if self.early is not None:
            check_at_least("the time before its bucket", self.early)


@dataclass(frozen=True)
class Bucket:
    """Gradients that become ready together, `ready` seconds into the backward pass.

    The first of the parameters is first used `needed` seconds into the forward pass, not counting
    waits or deferred updates. With None that is not known, or the bucket must not be deferred.
    """

    parameters: tuple[Parameter, ...]
    dtype: str = "float32"
    ready: float = 0.0
    needed: float | None = None

    def __post_init__(self) -> None:
        if not self.parameters:
            raise ValueError("a bucket needs at least one parameter")
        if self.dtype not in NUMBER_BYTES:
            raise ValueError(f"dtype must be one of {', '.join(NUMBER_BYTES)}; got {self.dtype!r}")
        check_at_least("the ready time", self.ready)
        if self.needed is not None:
            check_at_least("the time of first use", self.needed)

    def slowed(self, factor: float) -> "Bucket":
        needed = None if self.needed is None else self.needed * factor
        parameters = tuple(
            dataclasses.replace(each, early=each.early * factor) if each.early else each
            for each in self.parameters
        )
        return Bucket(parameters, self.dtype, self.ready * factor, needed)

    def is_split_by(self, cap_mb: float) -> bool:
        """Whether DDP would make several of it. DDP closes a bucket once it has reached the cap."""
        return self.bytes - max(each.bytes for each in self.parameters) >= cap_mb * 2**20

    @cached_property
    def bytes(self) -> int:
        return sum(parameter.bytes for parameter in self.parameters)

    @property
    def name(self) -> str:
        others = len(self.parameters) - 1
        return self.parameters[0].name + (f" and {others} more" if others else "")


@dataclass(frozen=True)
class Workload:
    """A step as it runs while nothing is being sent: forward, backward, then the rest.

    `buckets` are in the order they become ready, and the backward pass ends with the last. `rest`
    is all that follows the wait for the gradients, up to the next forward pass, and `update` is the
    part of it that is the optimizer's step. Where a step has several passes, `forward` is the
    first, the buckets are those of the last backward pass, and `accumulation` lies between them.
    """

    model: str
    buckets: tuple[Bucket, ...]
    forward: float = 0.0
    rest: float = 0.0
    # Each bucket's part of `forward`. Only a layer trace tells.
    forward_by_bucket: tuple[float, ...] = field(default=(), compare=False)
    update: float = 0.0
    accumulation: float = 0.0

    def __post_init__(self) -> None:
        if not self.buckets:
            raise ValueError("a workload needs at least one bucket")
        check_at_least("the forward time", self.forward)
        check_at_least("the rest of the step", self.rest)
        check_at_least("the optimizer's step", self.update)
        check_at_least("the time of accumulation", self.accumulation)
        for index in range(1, len(self.buckets)):
            if self.buckets[index].ready < self.buckets[index - 1].ready:
                raise ValueError(f"bucket {index} is ready before bucket {index - 1}")

    @property
    def backward(self) -> float:
        return self.buckets[-1].ready

    @property
    def outside_backward(self) -> float:
        return self.forward + self.accumulation + self.rest

    @property
    def compute(self) -> float:
        return self.backward + self.outside_backward

    @cached_property
    def bytes(self) -> int:
        return sum(bucket.bytes for bucket in self.buckets)

    @property
    def packed(self) -> int | None:
        """One rank's gradients after lossless coding, or None if none were measured."""
        parameters = [each for bucket in self.buckets for each in bucket.parameters]
        if all(each.packed is None for each in parameters):
            return None
        return sum(each.bytes if each.packed is None else each.packed for each in parameters)

    @property
    def knows_first_uses(self) -> bool:
        return any(bucket.needed is not None for bucket in self.buckets)

    def with_first_uses(self) -> "Workload":
        """Where none were measured, forward is estimated as the mirror image of backward."""
        if self.knows_first_uses:
            return self
        scale = self.forward / self.backward if self.backward else 0.0
        buckets = tuple(
            dataclasses.replace(each, needed=(self.backward - each.ready) * scale)
            for each in self.buckets
        )
        # The optimizer's step may not hide an all-gather, so the safe guess is all of the rest.
        return dataclasses.replace(self, buckets=buckets, update=self.update or self.rest)

    def slowed(self, factor: float) -> "Workload":
        """The same step on a rank that takes `factor` times as long."""
        if factor == 1:
            return self
        return Workload(
            self.model,
            tuple(each.slowed(factor) for each in self.buckets),
            self.forward * factor,
            self.rest * factor,
            tuple(seconds * factor for seconds in self.forward_by_bucket),
            self.update * factor,
            self.accumulation * factor,
        )
