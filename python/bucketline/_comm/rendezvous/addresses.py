"""Chooses the address and the port on which a rank listens. It never trusts a hostname."""

import ipaddress
import os
import re
import socket
from collections.abc import Sequence

import torch.distributed as dist

from bucketline import _core
from bucketline._errors import Error

_INTERFACE_VARIABLES = ("BUCKETLINE_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


class Listener:
    """The core's endpoint, with the addresses on which it listens."""

    def __init__(self, store: dist.Store | None) -> None:
        self._store = innermost(store)
        self._ports: dict[str, int] = {}
        self.endpoint = _core.Endpoint()
        self.local_name = self.endpoint.listen_locally()

    def propose_address(self) -> str | None:
        """That of the interface that the user named, else of the route to the store's host."""
        for variable in _INTERFACE_VARIABLES:
            if names := os.environ.get(variable):
                return _named_address(variable, names)
        store = self._store
        host = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")
        return _route_to(host) if host else None

    def listen(self, proposals: Sequence[str | None], all_local: bool = False) -> tuple[str, int]:
        """Over TCP. `proposals` are other ranks' addresses."""
        ip = _loopback() if all_local else _choose_address(self.propose_address(), proposals)
        if ip not in self._ports:
            first, last = port_range()
            if (port := self.endpoint.listen_on(ip, first, last)) is None:
                raise Error(
                    f"every port of BUCKETLINE_PORTS={first}-{last} is taken on {ip}: the range is "
                    "too small, or other programs have them. Each rank of a host needs one for "
                    "each open group, hook and communicator"
                )
            self._ports[ip] = port
        return ip, self._ports[ip]

    def close(self) -> None:
        self.endpoint.close()


def port_range() -> tuple[int, int]:
    """Zeros if any port will do."""
    if not (text := os.environ.get("BUCKETLINE_PORTS", "").strip()):
        return 0, 0
    ends = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})", text)
    if ends is None or not 0 < int(ends[1]) <= int(ends[2]) < 1 << 16:
        raise Error(
            f"BUCKETLINE_PORTS={text} is malformed; write FIRST-LAST with ports from 1 to 65535, "
            "as in 29600-29700"
        )
    return int(ends[1]), int(ends[2])


def innermost(store: dist.Store | None) -> dist.Store | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def is_routable(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback


def _choose_address(own: str | None, proposals: Sequence[str | None]) -> str:
    if own is not None and is_routable(own):
        return own
    # On the store's host the route is often the loopback, but the others show the network.
    for address in proposals:
        if address is not None and is_routable(address) and (route := _route_to(address)):
            return route
    addresses = [_core.interface_address(name) for _, name in socket.if_nameindex()]
    routable = [address for address in addresses if address is not None and is_routable(address)]
    if own is None and len(routable) > 1:
        raise Error(
            f"cannot tell which of {', '.join(routable)} the other hosts can reach; "
            "name the interface in BUCKETLINE_SOCKET_IFNAME"
        )
    return own or next(iter(routable), _loopback())


def _named_address(variable: str, names: str) -> str:
    for name in names.split(","):
        if address := _core.interface_address(name.strip()):
            return address
    present = ", ".join(name for _, name in socket.if_nameindex())
    raise Error(f"{variable}={names} names no interface that has an address; there are {present}")


def _route_to(host: str) -> str | None:
    try:
        candidates = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                # Connecting a datagram socket picks the route and sends nothing.
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return None


def _loopback() -> str:
    return _core.interface_address("lo") or "127.0.0.1"
