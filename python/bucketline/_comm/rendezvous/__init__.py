"""Has the ranks of a process group exchange their addresses, and connects the native core."""

import contextlib
import dataclasses
import glob
import logging
import resource
import secrets
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import bucketline
from bucketline import _core
from bucketline._comm.rendezvous.addresses import Listener, innermost, port_range
from bucketline._comm.rendezvous.agreement import OPEN_GROUPS, check_settings, list_ranks
from bucketline._comm.rendezvous.cores import describe_cores, is_crowded, usable_cores
from bucketline._comm.rendezvous.machine import cache_sizes
from bucketline._comm.rendezvous.over_group import GroupRendezvous
from bucketline._comm.rendezvous.over_store import StoreRendezvous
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


def resolve_group(process_group: object) -> dist.ProcessGroup:
    if process_group is None:
        if not dist.is_initialized():
            raise ValueError("call torch.distributed.init_process_group() first")
        process_group = dist.group.WORLD
    if process_group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of process_group")
    if isinstance(gloo := process_group, dist.ProcessGroupGloo):  # despite its name, a backend
        process_group = dist.ProcessGroup(gloo.rank(), gloo.size())  # type: ignore[call-arg]
        process_group._register_backend(torch.device("cpu"), process_group.BackendType.GLOO, gloo)
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup or None; got {process_group!r}")
    return process_group


def has_store(group: dist.ProcessGroup) -> bool:
    """MPI's groups hold a placeholder, and a store written in Python may lack these methods."""
    if (store := group.get_group_store()) is None:
        return False
    if isinstance(innermost(store), dist.TCPStore | dist.FileStore | dist.HashStore):
        return True
    try:
        store.compare_set("bucketline/works", "", "yes")
        return store.check(["bucketline/works"])
    except RuntimeError:
        return False


def connect(
    group: dist.ProcessGroup,
    *,
    lanes: int,
    transport: str,
    lossless: bool | str,
    timeout: float,
    settings: Mapping[str, object],
    job_ranks: Sequence[int],
) -> tuple[_core.Dispatcher, tuple[Location, ...], float | None]:
    """Every rank of the group calls this, with equal options and `settings`.

    The last result counts the host's cores if all data goes through its memory, since sending is
    then their work.
    """
    rank, set_up = group.rank(), max(timeout, SHORTEST_SET_UP_SECONDS)
    settings = {"lanes": lanes, "transport": transport, "lossless": lossless, **settings}
    _allow_descriptors(group.size() * (lanes + 4))
    store = group.get_group_store() if has_store(group) else None
    with contextlib.closing(Listener(store)) as listener:
        rendezvous: StoreRendezvous | GroupRendezvous = (
            StoreRendezvous(store, group, job_ranks or _members_of(group), listener, set_up)
            if store is not None
            else GroupRendezvous(group)
        )
        with rendezvous.sharing_failures():
            rendezvous.arrive()
            job = rendezvous.summarize(_describe_rank(listener, settings), _describe_job)
            locations = _locate_ranks(rendezvous, listener, rank, job, transport)
            members = [
                _core.Member(location.hostname, location.host, name, location.ip, location.port)
                for location, name in zip(locations, job["local_names"], strict=True)
            ]
            packs = lossless if isinstance(lossless, bool) else None
            roster = _core.Roster(
                rank, members, job["secret"], lanes, transport != "tcp", job_ranks, packs
            )
            processors = _core.Processors(**job["processors"])
            timeouts = _core.Timeouts(call=timeout, warn_after=WARN_AFTER_SECONDS, set_up=set_up)
            dispatcher = rendezvous.connect(
                partial(_core.Dispatcher, listener.endpoint, roster, processors, timeouts)
            )
    _log.info("rank %d of %d is connected: %s", rank, len(locations), locations[rank])
    if job_ranks:
        OPEN_GROUPS[dispatcher] = job["name"]
    return dispatcher, locations, None if locations[0].ip else job["cores"]


def _allow_descriptors(count: int) -> None:
    """Raises the soft limit only if these would take over half of what is left of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = len(glob.glob("/proc/self/fd/*")) + 2 * count  # noqa: PTH207, as Path.glob can raise
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, max(wanted, 2 * soft)), hard))


def _members_of(group: dist.ProcessGroup) -> list[int]:
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:  # it was made by hand
        return []


def _describe_rank(listener: Listener, settings: Mapping[str, object]) -> dict[str, object]:
    port_range()  # refuses a malformed one even where no rank uses TCP
    return {
        "settings": {"Bucketline's version": bucketline.__version__, **settings},
        "local_name": listener.local_name,
        "can_share": _core.can_share_memory(),
        "address": listener.propose_address(),
        "cores": describe_cores(),
        "caches": cache_sizes(),
        "name": secrets.token_hex(8),
        "secret": list(secrets.token_bytes(32)),
    }


def _describe_job(ranks: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Every rank reads this, so it holds only a few bytes for each."""
    check_settings([rank["settings"] for rank in ranks])
    cores = [rank["cores"] for rank in ranks]
    return {
        "name": ranks[0]["name"],
        "secret": ranks[0]["secret"],
        "local_names": [rank["local_name"] for rank in ranks],
        "can_share": [rank["can_share"] for rank in ranks],
        "addresses": [rank["address"] for rank in ranks],
        "processors": {
            "crowded": is_crowded(cores),
            # Both ends of a channel must size its slots alike.
            "core_cache": min(rank["caches"][0] for rank in ranks),
            "shared_cache": min(rank["caches"][1] for rank in ranks),
        },
        "cores": usable_cores(cores),
    }


def _locate_ranks(
    rendezvous: StoreRendezvous | GroupRendezvous,
    listener: Listener,
    rank: int,
    job: Mapping[str, Any],
    transport: str,
) -> tuple[Location, ...]:
    # Ranks share a host if they can hand each other memory, whatever their hostnames say.
    nearby = [other for other in range(rank) if _core.is_on_this_host(job["local_names"][other])]
    sharers = [other for other in nearby if job["can_share"][other]]
    host = sharers[0] if sharers and job["can_share"][rank] else rank
    found = rendezvous.summarize([socket.gethostname(), host, rank == 0 or 0 in nearby], list)
    hostnames, hosts, are_near_rank_0 = zip(*found, strict=True)

    apart = [other for other, other_host in enumerate(hosts) if other_host != 0]
    if apart and transport == "shm":
        message = f"transport='shm', but {list_ranks(apart)} cannot share memory with rank 0"
        raise Error(f"{message}; use transport='auto'", apart)
    addresses = [("", 0)] * len(hosts)
    if apart or transport == "tcp":
        own = listener.listen(job["addresses"], all_local=all(are_near_rank_0))
        addresses = rendezvous.summarize(own, list)
    return tuple(map(Location, hostnames, hosts, *zip(*addresses, strict=True)))
