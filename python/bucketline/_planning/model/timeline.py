"""The events of a timeline, measured or simulated."""

from collections.abc import Mapping
from typing import NamedTuple

COMPUTE_TRACK = "compute"


class Event(NamedTuple):
    """Something that took from `start` to `end`. Events on one track nest or do not overlap.

    `kind` is forward, accumulation, backward, wait, update or other on the compute track,
    all-reduce, reduce-scatter or all-gather on a lane's track, and read or copy on tracks of those
    names. `name` defaults to the kind.
    """

    kind: str
    track: str
    start: float
    end: float
    step: int
    rank: int = 0
    name: str = ""
    details: Mapping[str, str | int | float] | None = None


def lane_track(lane: int) -> str:
    return f"lane {lane}"
