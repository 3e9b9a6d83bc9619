"""Introduces the ranks of a process group to each other, and connects the native core."""

import contextlib
import dataclasses
import logging
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import bucketline
from bucketline import _core
from bucketline._comm.rendezvous.addresses import propose_address, settle_address
from bucketline._comm.rendezvous.agreement import OPEN_GROUPS, check_settings, list_ranks
from bucketline._comm.rendezvous.caches import cache_sizes
from bucketline._comm.rendezvous.cores import describe_cores, is_crowded, usable_cores
from bucketline._comm.rendezvous.meeting import Meeting
from bucketline._comm.rendezvous.stores import closing_own_store, store_of
from bucketline._errors import Error

_log = logging.getLogger("bucketline")

WARN_AFTER_SECONDS = 60.0
# Ranks start seconds apart, which a short timeout for collectives should not have to cover.
SHORTEST_SET_UP_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a rank is."""

    hostname: str
    host: int  # the lowest rank with which it can share memory
    ip: str  # empty if no rank uses TCP
    port: int


@dataclasses.dataclass(frozen=True)
class Connection:
    dispatcher: _core.Dispatcher
    locations: tuple[Location, ...]
    # The cores of the one host, if all data goes through its memory: sending is then their work.
    shared_cores: float | None


def resolve_group(process_group: object) -> dist.ProcessGroup:
    if process_group is None:
        if not dist.is_initialized():
            raise ValueError("call torch.distributed.init_process_group() first")
        process_group = dist.group.WORLD
    if process_group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of process_group")
    if isinstance(process_group, dist.ProcessGroupGloo):
        process_group = _group_around(process_group)
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup or None; got {process_group!r}")
    return process_group


def _group_around(gloo: dist.ProcessGroupGloo) -> dist.ProcessGroup:
    """Despite its name, a ProcessGroupGloo is only a backend."""
    group = dist.ProcessGroup(gloo.rank(), gloo.size())  # type: ignore[call-arg]
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


@closing_own_store
def connect(
    group: dist.ProcessGroup,
    *,
    lanes: int,
    transport: str,
    lossless: bool | str,
    timeout: float,
    settings: Mapping[str, object],
    job_ranks: Sequence[int] = (),
) -> Connection:
    """Every rank of the group calls this, with equal options and `settings`."""
    set_up_timeout = max(timeout, SHORTEST_SET_UP_SECONDS)
    rank, store = group.rank(), store_of(group, set_up_timeout)
    meeting = Meeting(store, rank, group.size(), set_up_timeout, job_ranks or _members_of(group))
    agreed = {"version": bucketline.__version__, "lanes": lanes, "transport": transport}
    agreed |= {"lossless": lossless, **settings}
    endpoint = _core.Endpoint()
    with contextlib.ExitStack() as stack:
        stack.callback(meeting.drop_lifelines)
        stack.callback(endpoint.close)
        stack.enter_context(meeting.sharing_failures())
        # On its own, so that ranks with different versions get this far whatever else has changed.
        meeting.summarize(agreed, check_settings)
        greeting = {
            "local_name": endpoint.listen_locally(),
            "can_share": _core.can_share_memory(),
            "address": propose_address(store),
            "cores": describe_cores(),
            "caches": cache_sizes(),
        }
        job = meeting.summarize(greeting, _describe_job)
        locations = _locate_ranks(meeting, endpoint, rank, job, transport)
        members = [
            _core.Member(location.hostname, location.host, name, location.ip, location.port)
            for location, name in zip(locations, job["local_names"], strict=True)
        ]
        insists = lossless if isinstance(lossless, bool) else None
        dispatcher = _core.Dispatcher(
            endpoint,
            _core.Roster(
                rank, members, job["secret"], lanes, transport != "tcp", job_ranks, insists
            ),
            processors=_core.Processors(**job["processors"]),
            patience=_core.Patience(
                timeout=timeout, warn_after=WARN_AFTER_SECONDS, set_up=set_up_timeout
            ),
            during_set_up=meeting.raise_known_failure,
        )
        try:
            meeting.conclude()
        except BaseException:
            dispatcher.close(None)
            raise
    _log.info("rank %d of %d is connected: %s", rank, len(locations), locations[rank])
    if job_ranks:
        OPEN_GROUPS[dispatcher] = meeting.name
    return Connection(dispatcher, locations, None if locations[0].ip else job["cores"])


def _members_of(group: dist.ProcessGroup) -> list[int]:
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:  # it was made by hand
        return []


def _describe_job(greetings: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """All that the ranks need of the greetings. Each reads it, so a rank adds few bytes to it."""
    cores = [greeting["cores"] for greeting in greetings]
    return {
        "local_names": [greeting["local_name"] for greeting in greetings],
        "can_share": [greeting["can_share"] for greeting in greetings],
        "addresses": [greeting["address"] for greeting in greetings],
        "processors": {
            "crowded": is_crowded(cores),
            # Both ends of a channel must size its slots alike.
            "core_cache": min(greeting["caches"][0] for greeting in greetings),
            "shared_cache": min(greeting["caches"][1] for greeting in greetings),
        },
        "cores": usable_cores(cores),
        "secret": list(secrets.token_bytes(32)),
    }


def _locate_ranks(
    meeting: Meeting,
    endpoint: _core.Endpoint,
    rank: int,
    job: Mapping[str, Any],
    transport: str,
) -> tuple[Location, ...]:
    # Ranks share a host if they can hand each other memory, whatever their hostnames say.
    nearby = [other for other in range(rank) if _core.is_on_this_host(job["local_names"][other])]
    sharers = [other for other in nearby if job["can_share"][other]]
    host = sharers[0] if sharers and job["can_share"][rank] else rank
    found = meeting.exchange([socket.gethostname(), host, rank == 0 or 0 in nearby])

    apart = [other for other, (_, other_host, _) in enumerate(found) if other_host != 0]
    if apart and transport == "shm":
        raise Error(
            f"transport='shm', but {list_ranks(apart)} cannot share memory with rank 0; "
            "use transport='auto'",
            apart,
        )
    if not apart and transport != "tcp":
        return tuple(Location(hostname, 0, "", 0) for hostname, _, _ in found)
    ip = settle_address(
        job["addresses"][rank],
        job["addresses"],
        all_local=all(is_near_rank_0 for _, _, is_near_rank_0 in found),
    )
    listening = meeting.exchange([ip, endpoint.listen_on(ip)])
    return tuple(
        Location(hostname, other_host, *address)
        for (hostname, other_host, _), address in zip(found, listening, strict=True)
    )
