"""Measured and simulated timelines, in the Chrome trace format that Perfetto opens."""

import json
from collections.abc import Iterable
from typing import Any

from bucketline._planning.formats.files import StrPath, write_atomically
from bucketline._planning.model.timeline import Event

_FORMAT = "bucketline-timeline"
_VERSION = 1


def save_timeline(
    events: Iterable[Event], path: StrPath, *, source: str, clock_error: float | None = None
) -> None:
    """`source` is "measured" or "simulated".

    With a `clock_error` the times are on a clock that the ranks share, and are written as they are.
    Otherwise they count from the first event.
    """
    ordered = sorted(events, key=lambda event: (event.start, -event.end, event.track))
    tracks = sorted({(event.rank, event.track) for event in ordered})
    thread_of = {track: number for number, track in enumerate(tracks, 1)}
    records = [_label("process", rank, 0, f"rank {rank}") for rank in dict(tracks)]
    records += [_label("thread", rank, thread_of[rank, name], name) for rank, name in tracks]
    origin = ordered[0].start if ordered and clock_error is None else 0.0
    for event in ordered:
        # Both ends are rounded alike, or neighbours would overlap by a nanosecond.
        start, end = (round((time - origin) * 1e9) for time in (event.start, event.end))
        records.append(
            {
                "ph": "X",
                "name": event.name or event.kind,
                "cat": event.kind,
                "pid": event.rank,
                "tid": thread_of[event.rank, event.track],
                "ts": start / 1e3,
                "dur": max(0, end - start) / 1e3,
                "args": {"step": event.step, **(event.details or {})},
            }
        )
    error = {} if clock_error is None else {"clock_error_us": round(clock_error * 1e6, 3)}
    about = json.dumps({"format": _FORMAT, "version": _VERSION, "source": source, **error})
    lines = ",\n".join(json.dumps(record) for record in records)
    text = f'{{"otherData": {about}, "displayTimeUnit": "ms", "traceEvents": [\n{lines}\n]}}\n'
    write_atomically(path, text.encode())


def _label(of: str, rank: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{of}_name", "pid": rank, "tid": thread, "args": {"name": name}}
