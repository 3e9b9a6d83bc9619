"""Finds the store that a group's ranks meet on, or opens one for a group that has none."""

import datetime
import functools
import json
import sys
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from bucketline import _core
from bucketline._comm.rendezvous.addresses import (
    innermost,
    listen_at,
    propose_address,
    settle_address,
)
from bucketline._errors import Error

_ENTRY_BYTES = 2048
_NO_STORES = (type(None), dist.Store)  # MPI's groups hold the latter

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def closing_own_store(set_up: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A TCPStore closes only with its last reference, which an error's traceback would hold."""

    @functools.wraps(set_up)
    def closing(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        handled = sys.exc_info()[1]
        try:
            return set_up(*arguments, **options)
        except BaseException as error:
            link: BaseException | None = error
            while link is not None and link is not handled:
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise

    return closing


def store_of(group: dist.ProcessGroup, timeout: float) -> dist.Store:
    store: dist.Store | None = group.get_group_store()
    if store is not None and _works(store):
        return store
    return dist.HashStore() if group.size() == 1 else _open_store(group, timeout)


def _works(store: dist.Store) -> bool:
    """MPI's groups hold a placeholder, and a store written in Python may lack these methods."""
    if isinstance(innermost(store), dist.TCPStore | dist.FileStore | dist.HashStore):
        return True
    try:
        store.compare_set("bucketline/works", "", "yes")
        return store.check(["bucketline/works"])
    except RuntimeError:
        return False


def _open_store(group: dist.ProcessGroup, timeout: float) -> dist.Store:
    """Rank 0 hosts it, and tells the others where by whatever means the group has."""
    limit = datetime.timedelta(seconds=min(timeout, 1e6))
    endpoint = _core.Endpoint()
    try:
        names = _all_gather(group, endpoint.listen_locally())
        all_local = group.rank() == 0 and all(map(_core.is_on_this_host, names))
        store, offer = None, None
        if group.rank() == 0:
            try:
                store = _host_store(all_local, limit)
                offer = {"ip": store.host, "port": store.port}
            except (RuntimeError, OSError) as error:
                offer = {"failure": str(error)[: _ENTRY_BYTES // 8]}
        place = _all_gather(group, offer)[0]
    finally:
        endpoint.close()
    if "failure" in place:
        raise Error(f"the group has no store, and rank 0 cannot open one: {place['failure']}", [0])
    try:
        return store or dist.TCPStore(place["ip"], place["port"], timeout=limit)
    except dist.DistError as error:
        raise Error(
            f"the group has no store, and the one that rank 0 opened at {place['ip']} cannot be "
            f"reached: {error}",
            [0],
        ) from error


def _host_store(all_local: bool, limit: datetime.timedelta) -> dist.TCPStore:
    ip = settle_address(propose_address(None), [], all_local=all_local)
    # Left to itself, a TCPStore listens on every interface.
    listener = listen_at(ip)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        ip, port, is_master=True, timeout=limit, master_listen_fd=listener.detach()
    )


def _all_gather(group: dist.ProcessGroup, value: Any) -> list[Any]:
    """As JSON, where torch's all_gather_object would unpickle."""
    kinds = [device.type for device in group._device_types]
    if not kinds and type(innermost(store := group.get_group_store())) not in _NO_STORES:
        return _gather_on_store(store, group.rank(), group.size(), value)
    if not kinds and type(group) is dist.ProcessGroup:
        raise ValueError(
            "process_group has neither a store nor a backend, so its ranks cannot meet"
        )
    device = "cpu" if "cpu" in kinds or not kinds else kinds[0]
    entry = json.dumps(value).encode().ljust(_ENTRY_BYTES)
    own = torch.tensor(list(entry), dtype=torch.uint8, device=device)
    entries = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(entries, own, group)
    return [json.loads(bytes(each.tolist())) for each in entries]


def _gather_on_store(store: dist.Store, rank: int, size: int, value: Any) -> list[Any]:
    """With only the methods that every store has."""
    turn = store.add(f"bucketline/turns/{rank}", 1)
    store.set(f"bucketline/turn-{turn}/{rank}", json.dumps(value))
    return [json.loads(store.get(f"bucketline/turn-{turn}/{each}")) for each in range(size)]
