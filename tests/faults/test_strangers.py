"""Who may connect, where, and for how long."""

import contextlib
import os
import resource
import socket
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator, Error, PeerError, _core
from ranks import run_ranks


def _visit(stack, family, address):
    last_rank_without_the_secret = bytes(32) + struct.pack("<II", 2, 1)
    rubbish = [b"GET / HTTP/1.1\r\n", os.urandom(999), last_rank_without_the_secret]
    for each in [b""] * 300 + rubbish:
        stranger = stack.enter_context(socket.socket(family))
        stranger.settimeout(10)
        stranger.connect(address)
        stranger.sendall(each)


def _visit_own_listeners(stack):
    """Has strangers call on each socket as soon as this rank listens on it."""
    addresses = []

    def visit(family, address):
        addresses.append((family, address))
        _visit(stack, family, address)

    listen_locally, listen_on = _core.Endpoint.listen_locally, _core.Endpoint.listen_on

    def listen_locally_visited(endpoint):
        name = listen_locally(endpoint)
        visit(socket.AF_UNIX, f"\0{name}")
        return name

    def listen_on_visited(endpoint, host, *ports):
        assert host == "127.0.0.1"
        port = listen_on(endpoint, host, *ports)
        visit(socket.AF_INET, (host, port))
        return port

    _core.Endpoint.listen_locally = listen_locally_visited
    _core.Endpoint.listen_on = listen_on_visited
    return addresses


def _strangers(transport):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        addresses = _visit_own_listeners(stack)
        with Communicator(transport=transport) as comm:
            (_, local_name), *over_tcp = addresses
            assert len(over_tcp) == (transport == "tcp")
            assert not _core.is_on_this_host(local_name[1:])
            # A TCP channel connects at its first use, so that listener stays.
            for family, address in over_tcp:
                _visit(stack, family, address)
            for lane in (0, 1):
                comm.all_reduce(tensor := torch.ones(5), lane=lane)
                assert (tensor == 3).all()
        rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines())
        listening = {row[1] for row in rows if row[3] == "0A"}
        assert not any(f"0100007F:{port:04X}" in listening for _, (_, port) in over_tcp)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_silent_and_rude_strangers_do_not_disturb_set_up(transport):
    run_ranks(3, _strangers, transport)


def _unreachable():
    # Bound, so that nobody else has the port, but not listening.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = [closed.getsockname()[1]]
        if dist.get_rank() == 0:
            _core.Endpoint.listen_on = lambda *_: port[0]
        dist.broadcast_object_list(port)
        with pytest.raises(PeerError, match=f"connect to rank 0 .* at 127.0.0.1:{port[0]}"):
            Communicator(transport="tcp")


def test_a_failed_connection_says_which_address_was_tried():
    run_ranks(2, _unreachable)


def _unknown_interface():
    if dist.get_rank() == 1:
        os.environ["BUCKETLINE_SOCKET_IFNAME"] = "nowhere0"
    with pytest.raises(Error, match="BUCKETLINE_SOCKET_IFNAME=nowhere0 names no interface"):
        Communicator()


def test_an_unknown_interface_is_named_on_every_rank():
    run_ranks(2, _unknown_interface)


def _on_given_ports():
    def use(ports, transport="tcp"):
        os.environ["BUCKETLINE_PORTS"] = ports
        return Communicator(transport=transport)

    for malformed in ("29600", "2-1", "0-9", "1-65536", "a-b", "1-2,4-5"):
        with pytest.raises(Error, match=f"BUCKETLINE_PORTS={malformed} is malformed"):
            use(malformed, "shm")

    # Bound like a listener's, so that ranks may listen there and the kernel hands out neither.
    while True:
        held = [socket.socket(), socket.socket()]
        for each in held:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held[0].bind(("127.0.0.1", 0))
        with contextlib.suppress(OSError, OverflowError):
            held[1].bind(("127.0.0.1", held[0].getsockname()[1] + 1))
            break
    dist.broadcast_object_list(first := [held[0].getsockname()[1]])
    both = f"{first[0]}-{first[0] + 1}"
    for _ in range(2):
        with use(both) as comm:
            assert {at.port for at in comm._context.locations} == {first[0], first[0] + 1}
            comm.barrier()
    with pytest.raises(Error, match=r"every port of .* is taken on 127.0.0.1: .* too small"):
        use(f"{first[0]}-{first[0]}")
    dist.barrier()
    if dist.get_rank() == 0:
        held[1].listen()
    with pytest.raises(Error, match=f"every port of BUCKETLINE_PORTS={both} is taken"):
        use(both)


def test_ranks_listen_only_on_the_ports_that_they_are_given():
    run_ranks(2, _on_given_ports)


def _two_jobs():
    rank = dist.get_rank()
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    for transport in ("shm", "tcp"):
        with Communicator(groups[rank // 2], transport=transport) as comm:
            tensor = torch.full((50_000,), rank)
            comm.all_reduce(tensor)
            assert (tensor == (1, 5)[rank // 2]).all()


def test_two_jobs_on_one_machine():
    run_ranks(4, _two_jobs)
