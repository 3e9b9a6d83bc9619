"""Profiles as versioned JSON. docs/reference/formats.md describes the format.

The structs give its keys and types. Their attributes are named as in the model's own classes, so
msgspec converts between the two.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from bucketline._planning.formats.files import (
    MAX_LAYERS,
    WHAT_IS_READ,
    StrPath,
    blaming,
    read_text,
    write_atomically,
)
from bucketline._planning.model.network import Curve, Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.profile import Profile
from bucketline._planning.model.workload import Bucket, Workload

_FORMAT = "bucketline-profile"
_VERSION = 1
_CHROME_TRACE = re.compile(r'"ph"\s*:\s*"\w"|"traceEvents"\s*:')

# Larger numbers are mistakes, and would overflow the planner's sums.
_Real = Annotated[float, Meta(ge=0, le=1 << 53)]
_Whole = Annotated[int, Meta(ge=0, le=1 << 53)]
_Type = TypeVar("_Type")


class _Parameter(Struct, omit_defaults=True):
    name: str
    bytes: _Whole
    early: _Real | None = field(default=None, name="early_s")
    packed: _Whole | None = field(default=None, name="packed_bytes")


class _Bucket(Struct, omit_defaults=True):
    ready: _Real = field(name="ready_s")
    dtype: str
    parameters: list[_Parameter]
    needed: _Real | None = field(default=None, name="needed_s")


class _Curve(Struct):
    sizes: list[_Whole] = field(name="bytes")
    seconds: list[_Real]


class _Slowdown(Struct):
    startups: _Real
    transfers: _Real
    compute: _Real
    collectives: _Real


class _Network(Struct, omit_defaults=True):
    ranks: _Whole
    submit: _Real = field(name="submit_s")
    interference: _Slowdown = field(name="slowdown")
    curves: dict[str, _Curve] = field(name="algorithms")
    codec_curves: dict[str, _Curve] = field(name="codecs")
    spare_core: bool = True
    hosts: _Whole | None = None
    copy_per_byte: _Real = field(default=0.0, name="copy_s_per_byte")
    packs: bool = field(default=False, name="lossless")


class _Group(Struct, omit_defaults=True):
    buckets: list[_Whole]
    lane: _Whole
    algorithm: str
    deferred: _Real = 0.0
    turn: _Whole = 0


class _Plan(Struct):
    name: str
    groups: list[_Group]
    compression: str | None
    staleness: _Whole


class _Header(Struct):
    format: str
    version: Annotated[int, Meta(ge=1)]


class _Profile(_Header, omit_defaults=True):
    model: str
    device: str
    forward_s: _Real
    rest_s: _Real
    measured_step_s: _Real | None
    buckets: Annotated[list[_Bucket], Meta(max_length=MAX_LAYERS)]
    network: _Network
    plan: _Plan
    update_s: _Real = 0.0
    accumulation_s: _Real = 0.0


def save_profile(profile: Profile, path: StrPath) -> None:
    write_atomically(path, format_profile(profile).encode())


def load_profile(path: StrPath) -> Profile:
    """Raises OSError, or a ValueError of one line that names the file, the cause and the place."""
    return parse_profile(read_text(path), str(path))


def format_profile(profile: Profile) -> str:
    """The file's text. It is also the way to send a profile to another rank or to a checkpoint."""
    workload = profile.workload
    saved = _Profile(
        format=_FORMAT,
        version=_VERSION,
        model=workload.model,
        device=profile.device,
        forward_s=workload.forward,
        rest_s=workload.rest + workload.accumulation,
        measured_step_s=profile.measured_step,
        buckets=_converted(workload.buckets, list[_Bucket]),
        network=_converted(profile.network, _Network),
        plan=_converted(profile.plan, _Plan),
        update_s=workload.update,
        accumulation_s=workload.accumulation,
    )
    return json.dumps(msgspec.to_builtins(saved), indent=1) + "\n"


def parse_profile(text: str, source: str) -> Profile:
    """The inverse of `format_profile`. `source` names the text in errors."""
    with blaming(source):
        if _CHROME_TRACE.search(text):
            raise ValueError(
                f"this is a profiler's trace or a timeline, not a profile. {WHAT_IS_READ}"
            )
        document = _parse_json(text)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError(f'this is not a profile: it lacks "format": "{_FORMAT}"')
        if (version := _converted(document, _Header).version) > _VERSION:
            raise ValueError(
                f"the profile has version {version}, from a newer Bucketline; "
                f"this one reads up to version {_VERSION}, so upgrade it"
            )
        return _profile(_converted(document, _Profile))


def _profile(saved: _Profile) -> Profile:
    buckets = _converted(saved.buckets, tuple[Bucket, ...], "buckets")
    accumulation = min(saved.rest_s, saved.accumulation_s)
    times = saved.forward_s, saved.rest_s - accumulation, (), saved.update_s, accumulation
    network = _converted(saved.network, Network, "network")
    # Of equally fast curves the first is taken, which must not depend on a JSON tool's key order.
    curves, codecs = _sorted(network.curves), _sorted(network.codec_curves)
    network = replace(network, curves=curves, codec_curves=codecs, device=saved.device)
    workload, plan = Workload(saved.model, buckets, *times), _converted(saved.plan, Plan, "plan")
    return Profile(workload, network, plan, saved.device, saved.measured_step_s)


def _sorted(curves: Mapping[str, Curve]) -> dict[str, Curve]:
    return dict(sorted(curves.items()))


def _converted(value: object, kind: type[_Type], place: str = "") -> _Type:
    try:
        return msgspec.convert(value, kind, strict=False, from_attributes=True)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        place = (place + path).strip(".`")
        raise ValueError(f"{place}: {cause}" if place else cause) from None


def _parse_json(text: str) -> object:
    """Unlike msgspec's parser, the standard one tells the line, and sees repeated keys."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON, or is cut short: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if seen.setdefault(key, value) is not value and seen[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    return seen
