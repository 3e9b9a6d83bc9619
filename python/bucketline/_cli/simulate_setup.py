"""Turns the arguments of `bucketline simulate` into what is to be simulated."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

from bucketline import _text
from bucketline._cli.simulate_networks import networks_for
from bucketline._planning import Network, Profile, Workload, parse_profile
from bucketline._planning.formats.files import read_text
from bucketline._planning.formats.trace_file import device_of, parse_layers, workload_of
from bucketline._planning.model.accumulation import accumulated
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.planners.advice import Options
from bucketline._planning.planners.comparison import DEFAULTS

_JSON = re.compile(r"\s*(\[\s*)?\{")
_DEFAULT_RANKS = 4
# Below this share of compute, the rest of the step can hardly hold an optimizer's step.
_LEAST_UPDATE = 0.002


class Setup(NamedTuple):
    workload: Workload
    networks: list[Network]  # one for each number of ranks
    hosts: Hosts
    options: Options
    conditions: str  # the network and the options, in words
    compute_times: str  # whose they are, in words
    estimates_first_uses: bool

    def notes(self, ranks: int) -> list[str]:
        """What the reader of the results for so many ranks might not expect."""
        notes, per_host = [], self.hosts.ranks_per_host
        if 1 < ranks <= per_host:
            notes.append(
                f"All {ranks:,} ranks fit on one host, so none uses the link between hosts."
            )
        elif ranks > 1 and ranks % per_host:
            notes.append(
                f"{ranks:,} ranks do not fill the last host: it has {ranks % per_host:,} "
                f"where the others have {per_host:,}."
            )
        if self.estimates_first_uses:
            notes.append(
                "The profile does not say when parameters are first used, so the figures for "
                "overlap_forward are estimates."
            )
        if self.workload.rest <= _LEAST_UPDATE * self.workload.compute:
            notes.append(
                "The optimizer's step takes almost no time here. If it was left out, the gains are "
                "off: record it too, or give --update-ms."
            )
        return notes


def set_up(arguments: argparse.Namespace) -> Setup:
    _check_flags(arguments)
    workload, profile, device = _load(arguments.trace)
    scale = arguments.compute_scale or 1.0
    workload = _with_update(workload.slowed(scale), arguments.update_ms, profile)
    if arguments.accumulate is not None:
        workload = accumulated(workload, arguments.accumulate)

    ranks = arguments.ranks or (profile.network.ranks if profile else _DEFAULT_RANKS,)
    if len(arguments.stragglers) > max(ranks):
        most = _text.count(max(ranks), "rank")
        raise ValueError(f"there are {len(arguments.stragglers)} stragglers for {most}")
    # It decides what encoding costs. A device that is faster or unknown is taken for a GPU.
    is_cpu = scale >= 1 and (device or "").casefold().startswith("cpu")
    networks, conditions = networks_for(arguments, profile, ranks, "cpu" if is_cpu else "cuda")

    options = _options(arguments, Options.of(profile.plan) if profile else DEFAULTS)
    conditions += "" if options == DEFAULTS else f", with {options.written_after(DEFAULTS)}"
    whose = f"measured on {device}" if device else "from a device that it does not name"
    compute_times = f"those of {Path(arguments.trace).name}, {whose}"
    compute_times += "" if scale == 1 else f", multiplied by {scale:g}"

    read, copy = ((ms or 0) / 1e3 for ms in (arguments.read_ms, arguments.copy_ms))
    hosts = Hosts(arguments.ranks_per_host, arguments.stragglers, read, copy)
    estimates = not workload.knows_first_uses
    workload = workload.with_first_uses()
    return Setup(workload, networks, hosts, options, conditions, compute_times, estimates)


def _with_update(workload: Workload, update_ms: float | None, profile: Profile | None) -> Workload:
    if update_ms is None:
        return workload
    # Besides an update, a trace has the backward pass of layers without gradients there.
    rest = update_ms / 1e3 + (0 if profile else workload.rest - workload.update)
    return dataclasses.replace(workload, rest=rest, update=update_ms / 1e3)


def _options(arguments: argparse.Namespace, saved: Options) -> Options:
    """A flag for staleness or for overlap sets aside the profile's choice of the other."""
    if arguments.overlap_forward and arguments.staleness:
        raise ValueError("--overlap-forward does not go with --staleness 1")
    compression = arguments.compression or saved.compression
    staleness = arguments.staleness
    if staleness is None:
        staleness = 0 if arguments.overlap_forward else saved.staleness
    overlap = arguments.overlap_forward or (saved.overlap_forward and not staleness)
    return Options(overlap, None if compression == "none" else compression, staleness)


def _check_flags(arguments: argparse.Namespace) -> None:
    given = {name for name, value in vars(arguments).items() if value is not None}
    ways = (("network",), ("gbit", "latency_us"), ("startup_us", "ns_per_byte"))
    if sum(not given.isdisjoint(way) for way in ways) > 1:
        raise ValueError(
            "give the network in one way only: --network, or --gbit with --latency-us, "
            "or --startup-us with --ns-per-byte"
        )
    if "latency_us" in given and "gbit" not in given:
        raise ValueError("--latency-us needs --gbit")
    if ("startup_us" in given) != ("ns_per_byte" in given):
        raise ValueError("--startup-us and --ns-per-byte go together")
    if "host_network" in given and (arguments.ranks_per_host == 1 or "startup_us" in given):
        raise ValueError("--host-network needs --ranks-per-host, and does not go with --startup-us")
    for output in (arguments.plot, arguments.timeline):
        if output is not None and Path(output).resolve() == Path(arguments.trace).resolve():
            raise ValueError(f"{output}: writing this would overwrite the trace")


def _load(path: str) -> tuple[Workload, Profile | None, str | None]:
    """The last is the device's type, and then any words that tell which it was."""
    try:
        text = read_text(path)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    device = device_of(text)
    if _JSON.match(text) or (Path(path).suffix.lower() == ".json" and device is None):
        profile = parse_profile(text, path)
        return profile.workload, profile, profile.device
    return workload_of(parse_layers(text, path), Path(path).stem), None, device
