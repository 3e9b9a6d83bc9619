"""Which buckets travel together, on which lane and by which algorithm."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from bucketline._options import (
    ALGORITHMS,
    COMPRESSIONS,
    HALVING_ALGORITHMS,
    MAX_LANES,
    check_choice,
    check_integer,
)
from bucketline._planning.model.workload import Bucket


@dataclass(frozen=True)
class Group:
    """Buckets of one dtype, by index, reduced as one buffer as soon as the last is ready.

    Where `deferred` is above 0, the group is reduce-scattered, and that share of its bytes is
    gathered only after the backward pass, in the order of `turn`. The others are gathered at once.
    """

    buckets: tuple[int, ...]
    lane: int = 0
    algorithm: str = "auto"
    deferred: float = 0.0
    turn: int = 0

    def __post_init__(self) -> None:
        if not self.buckets or any(a >= b for a, b in itertools.pairwise(self.buckets)):
            raise ValueError("a group needs at least one bucket, and its buckets in rising order")
        check_integer("lane", self.lane, 0, MAX_LANES - 1)
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        if not 0 <= self.deferred <= 1:
            raise ValueError(f"deferred must be a share from 0 to 1; got {self.deferred!r}")
        check_integer("turn", self.turn, 0)
        if self.deferred:
            check_choice(
                "a deferred group's algorithm", self.algorithm, ("auto", *HALVING_ALGORITHMS)
            )

    def bytes(self, buckets: Sequence[Bucket]) -> int:
        return sum(buckets[index].bytes for index in self.buckets)

    def dtype(self, buckets: Sequence[Bucket]) -> str:
        return buckets[self.buckets[0]].dtype


@dataclass(frozen=True)
class Plan:
    """A step's groups in the order they start, which is the order of their last buckets."""

    name: str
    groups: tuple[Group, ...]
    compression: str | None = None
    staleness: int = 0

    def __post_init__(self) -> None:
        check_choice("compression", self.compression, COMPRESSIONS)
        check_integer("staleness", self.staleness, 0, 1)
        if any(a.buckets[-1] > b.buckets[-1] for a, b in itertools.pairwise(self.groups)):
            raise ValueError("groups must be in the order of their last buckets")
        if self.defers and self.staleness:
            raise ValueError("a plan with staleness cannot defer all-gathers")
        if self.defers and self.lanes > 1:
            raise ValueError("a plan that defers all-gathers must use lane 0 only")

    @property
    def defers(self) -> bool:
        """Whether any all-gather waits for the next forward pass."""
        return any(group.deferred for group in self.groups)

    @property
    def lanes(self) -> int:
        """How many lanes a communicator needs to run the plan."""
        return 1 + max((group.lane for group in self.groups), default=0)

    def check_covers(self, buckets: Sequence[Bucket]) -> None:
        sent = sorted(index for group in self.groups for index in group.buckets)
        if sent != list(range(len(buckets))):
            raise ValueError(f"the groups must hold each of the {len(buckets)} buckets once")
        for number, group in enumerate(self.groups):
            dtypes = sorted({buckets[index].dtype for index in group.buckets})
            if len(dtypes) > 1:
                raise ValueError(f"group {number} mixes {' and '.join(dtypes)}")
