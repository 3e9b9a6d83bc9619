"""Finds a port for a job's store."""

import socket


def hold_a_port():
    """Until the socket is closed, Linux hands its port to nobody, but a store may listen there."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held
