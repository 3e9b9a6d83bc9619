"""How fast the ranks compute, and how their batches reach them."""

from typing import NamedTuple


class Hosts(NamedTuple):
    """Rank r takes `stragglers[r]` times as long to compute; the ranks after those are normal.

    `read` and `copy` are for one batch. A host reads one batch at a time, and each rank has its own
    path for the copy to its device.
    """

    ranks_per_host: int = 1
    stragglers: tuple[float, ...] = ()
    read: float = 0.0
    copy: float = 0.0

    def slowest(self, ranks: int) -> float:
        return max(self.stragglers[:ranks], default=1.0)

    def reading(self, ranks: int) -> float:
        """The time for all of a host's batches."""
        return self.read * min(ranks, self.ranks_per_host)


EQUAL_HOSTS = Hosts()
