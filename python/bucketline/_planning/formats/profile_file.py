"""Profiles as versioned JSON. docs/reference/formats.md describes the format."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from bucketline._planning.formats.files import (
    MAX_LAYERS,
    WHAT_IS_READ,
    StrPath,
    blaming,
    read_text,
    write_atomically,
)
from bucketline._planning.formats.typed_json import Real, Whole, convert, parse_json
from bucketline._planning.model.network import Curve, Interference, Network
from bucketline._planning.model.plan import Group, Plan
from bucketline._planning.model.profile import Profile
from bucketline._planning.model.workload import Bucket, Parameter, Workload

_FORMAT = "bucketline-profile"
_VERSION = 1
_CHROME_TRACE = re.compile(r'"ph"\s*:\s*"\w"|"traceEvents"\s*:')


class _Parameter(Struct):
    name: str
    bytes: Whole
    early_s: Real | None = None
    packed_bytes: Whole | None = None


class _Bucket(Struct):
    ready_s: Real
    dtype: str
    parameters: list[_Parameter]
    needed_s: Real | None = None


class _Curve(Struct):
    bytes: list[Whole]
    seconds: list[Real]


class _Slowdown(Struct):
    startups: Real
    transfers: Real
    compute: Real
    collectives: Real


class _Network(Struct):
    ranks: Whole
    submit_s: Real
    slowdown: _Slowdown
    # Curves are converted one by one, since msgspec's errors leave out a dictionary's keys.
    algorithms: dict[str, Any]
    codecs: dict[str, Any]
    spare_core: bool = True
    hosts: Whole | None = None
    copy_s_per_byte: Real = Real(0)
    lossless: bool = False


class _Group(Struct):
    buckets: list[Whole]
    lane: Whole
    algorithm: str
    deferred: Real = Real(0)
    turn: Whole = Whole(0)


class _Plan(Struct):
    name: str
    groups: list[_Group]
    compression: str | None
    staleness: Whole


class _Header(Struct):
    version: Whole


class _Profile(Struct):
    model: str
    device: str
    forward_s: Real
    rest_s: Real
    measured_step_s: Real | None
    buckets: Annotated[list[_Bucket], msgspec.Meta(max_length=MAX_LAYERS)]
    network: _Network
    plan: _Plan
    update_s: Real = Real(0)
    accumulation_s: Real = Real(0)


def save_profile(profile: Profile, path: StrPath) -> None:
    write_atomically(path, format_profile(profile).encode())


def load_profile(path: StrPath) -> Profile:
    """Raises OSError, or a ValueError of one line that names the file, the place and the cause."""
    return parse_profile(read_text(path), str(path))


def format_profile(profile: Profile) -> str:
    """The file's text. It is also the way to send a profile to another rank or to a checkpoint."""
    workload, network, plan = profile.workload, profile.network, profile.plan
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": workload.model,
        "device": profile.device,
        "forward_s": workload.forward,
        "rest_s": workload.rest + workload.accumulation,
        **({"accumulation_s": workload.accumulation} if workload.accumulation else {}),
        **({"update_s": workload.update} if workload.update else {}),
        "measured_step_s": profile.measured_step,
        "buckets": [
            {
                "ready_s": bucket.ready,
                **({} if bucket.needed is None else {"needed_s": bucket.needed}),
                "dtype": bucket.dtype,
                "parameters": list(map(_format_parameter, bucket.parameters)),
            }
            for bucket in workload.buckets
        ],
        "network": {
            "ranks": network.ranks,
            "submit_s": network.submit,
            "slowdown": dataclasses.asdict(network.interference),
            "algorithms": _format_curves(network.curves),
            "codecs": _format_curves(network.codec_curves),
            **({} if network.spare_core else {"spare_core": False}),
            **({} if network.hosts is None else {"hosts": network.hosts}),
            **({"copy_s_per_byte": network.copy_per_byte} if network.copy_per_byte else {}),
            **({"lossless": True} if network.packs else {}),
        },
        "plan": {**dataclasses.asdict(plan), "groups": list(map(_format_group, plan.groups))},
    }
    return json.dumps(document, indent=1) + "\n"


def _format_parameter(parameter: Parameter) -> dict[str, object]:
    early = {} if parameter.early is None else {"early_s": parameter.early}
    packed = {} if parameter.packed is None else {"packed_bytes": parameter.packed}
    return {"name": parameter.name, "bytes": parameter.bytes, **packed, **early}


def parse_profile(text: str, source: str) -> Profile:
    """The inverse of `format_profile`. `source` names the text in errors."""
    with blaming(source):
        if _CHROME_TRACE.search(text):
            raise ValueError(
                f"this is a profiler's trace or a timeline, not a profile. {WHAT_IS_READ}"
            )
        return _profile(parse_json(text))


def _format_group(group: Group) -> dict[str, Any]:
    halves = {"deferred": group.deferred, "turn": group.turn} if group.deferred else {}
    return {"buckets": group.buckets, "lane": group.lane, "algorithm": group.algorithm, **halves}


def _format_curves(curves: Mapping[str, Curve]) -> dict[str, Any]:
    return {name: {"bytes": each.sizes, "seconds": each.seconds} for name, each in curves.items()}


def _profile(document: object) -> Profile:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'this is not a profile: it lacks "format": "{_FORMAT}"')
    version = convert(document, _Header).version
    if version > _VERSION:
        raise ValueError(
            f"the profile has version {version}, from a newer Bucketline; "
            f"this one reads up to version {_VERSION}, so upgrade it"
        )
    if version < 1:
        raise ValueError(f"version: there is no version {version}")
    saved = convert(document, _Profile)
    buckets = tuple(_bucket(each, f"buckets[{at}]") for at, each in enumerate(saved.buckets))
    with blaming("buckets"):
        forward, update = float(saved.forward_s), float(saved.update_s)
        rest = float(saved.rest_s)
        accumulation = min(rest, float(saved.accumulation_s))
        workload = Workload(
            saved.model, buckets, forward, rest - accumulation, (), update, accumulation
        )
    network = _network(saved.network, saved.device)
    groups = tuple(_group(each, f"plan.groups[{at}]") for at, each in enumerate(saved.plan.groups))
    measured = None if saved.measured_step_s is None else float(saved.measured_step_s)
    with blaming("plan"):
        plan = Plan(saved.plan.name, groups, saved.plan.compression, int(saved.plan.staleness))
        return Profile(workload, network, plan, saved.device, measured)


def _parameter(saved: _Parameter) -> Parameter:
    early = None if saved.early_s is None else float(saved.early_s)
    packed = None if saved.packed_bytes is None else int(saved.packed_bytes)
    return Parameter(saved.name, int(saved.bytes), early, packed)


def _bucket(saved: _Bucket, place: str) -> Bucket:
    parameters = tuple(map(_parameter, saved.parameters))
    with blaming(place):
        needed = None if saved.needed_s is None else float(saved.needed_s)
        return Bucket(parameters, saved.dtype, float(saved.ready_s), needed)


def _group(saved: _Group, place: str) -> Group:
    with blaming(place):
        buckets, lane = tuple(map(int, saved.buckets)), int(saved.lane)
        return Group(buckets, lane, saved.algorithm, float(saved.deferred), int(saved.turn))


def _network(saved: _Network, device: str) -> Network:
    curves, codecs = _curves(saved.algorithms, "algorithms"), _curves(saved.codecs, "codecs")
    with blaming("network.slowdown"):
        slowdown = Interference(*map(float, msgspec.structs.astuple(saved.slowdown)))
    with blaming("network"):
        ranks, submit = int(saved.ranks), float(saved.submit_s)
        hosts = None if saved.hosts is None else int(saved.hosts)
        spare_core, copy = saved.spare_core, float(saved.copy_s_per_byte)
        return Network(
            ranks, curves, codecs, slowdown, submit, spare_core, hosts, device, copy, saved.lossless
        )


def _curves(entries: dict[str, Any], key: str) -> dict[str, Curve]:
    curves = {}
    # Of equally fast curves the first is taken, which must not depend on a JSON tool's key order.
    for name, entry in sorted(entries.items()):
        place = f"network.{key}.{name}"
        saved = convert(entry, _Curve, place)
        with blaming(place):
            curves[name] = Curve(tuple(map(int, saved.bytes)), tuple(map(float, saved.seconds)))
    return curves
