"""What one rank computes in a training step. Times are in seconds throughout this package."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from bucketline._options import check_choice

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
_DDP_FIRST_CAP_MB, _DDP_CAP_MB = 1, 25


@dataclass(frozen=True)
class Parameter:
    name: str
    bytes: int
    # How long before its bucket its gradient is ready, if that was measured.
    early: float | None = field(default=None, compare=False)
    # What the lossless codec makes of one rank's gradient, if that was measured.
    packed: int | None = field(default=None, compare=False)

    @property
    def packed_share(self) -> float:
        return 1.0 if self.packed is None else min(1.0, self.packed / max(self.bytes, 1))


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
        check_choice("dtype", self.dtype, tuple(NUMBER_BYTES))

    def slowed(self, factor: float) -> "Bucket":
        parameters = tuple(
            replace(each, early=each.early * factor) if each.early else each
            for each in self.parameters
        )
        needed = None if self.needed is None else self.needed * factor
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
        for index, (earlier, later) in enumerate(itertools.pairwise(self.buckets)):
            if later.ready < earlier.ready:
                raise ValueError(f"bucket {index + 1} is ready before bucket {index}")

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
        return round(sum(each.bytes * each.packed_share for each in parameters))

    @property
    def knows_first_uses(self) -> bool:
        return any(bucket.needed is not None for bucket in self.buckets)

    def by_dtype(self, indices: Iterable[int]) -> dict[str, list[int]]:
        parts: dict[str, list[int]] = {}
        for index in indices:
            parts.setdefault(self.buckets[index].dtype, []).append(index)
        return parts

    def ddp_buckets(self, cap_mb: float | None = None) -> list[list[int]]:
        """DDP's rule: each dtype fills a bucket of its own, which closes at the cap."""
        closed = []
        for indices in self.by_dtype(range(len(self.buckets))).values():
            first = filled = 0
            for stop, index in enumerate(indices, 1):
                filled += self.buckets[index].bytes
                limit = cap_mb or (_DDP_CAP_MB if first else _DDP_FIRST_CAP_MB)
                if filled >= limit * 2**20 or stop == len(indices):
                    closed.append(indices[first:stop])
                    first, filled = stop, 0
        return sorted(closed, key=max)

    def rebucketed(self, cap_mb: float | None) -> "Workload":
        """The same step in the buckets that DDP makes with this `bucket_cap_mb`."""
        apart = sorted(self._by_parameter(), key=lambda bucket: bucket.ready)
        fine, buckets = replace(self, buckets=tuple(apart), forward_by_bucket=()), []
        for indices in fine.ddp_buckets(cap_mb):
            members = [apart[index] for index in indices]
            needs = [each.needed for each in members if each.needed is not None]
            needed = min(needs) if len(needs) == len(members) else None
            parameters = tuple(each.parameters[0] for each in members)
            buckets.append(replace(members[-1], parameters=parameters, needed=needed))
        return replace(fine, buckets=tuple(buckets))

    def _by_parameter(self) -> Iterator[Bucket]:
        """A parameter that was not timed takes a part of its bucket's time, by its bytes."""
        starts: dict[str, float] = {}
        for bucket in self.buckets:
            per_byte = (bucket.ready - starts.get(bucket.dtype, 0.0)) / max(bucket.bytes, 1)
            starts[bucket.dtype], to_come = bucket.ready, bucket.bytes
            for parameter in bucket.parameters:
                to_come -= parameter.bytes
                early = to_come * per_byte if parameter.early is None else parameter.early
                # The pass must stay as long as it was.
                moment = max(0.0, bucket.ready - early) if to_come else bucket.ready
                yield Bucket((parameter,), bucket.dtype, moment, bucket.needed)

    def with_first_uses(self) -> "Workload":
        """Where none were measured, forward is estimated as the mirror image of backward."""
        if self.knows_first_uses:
            return self
        scale = self.forward / self.backward if self.backward else 0.0
        buckets = (replace(b, needed=(self.backward - b.ready) * scale) for b in self.buckets)
        # The optimizer's step may not hide an all-gather, so the safe guess is all of the rest.
        return replace(self, buckets=tuple(buckets), update=self.update or self.rest)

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
