"""Runs a command as two ranks on two emulated hosts, or else on loopback.

    on_two_hosts.py GBIT COMMAND...

With a GBIT of 0 the link is not slowed. The ranks find its rate in LINK_GBIT, unless they are on
loopback, where they have to pretend their hosts.
"""

import subprocess
import sys
from pathlib import Path

from held_port import hold_a_port
from sharing import sharing_environment

sys.path.append(str(Path(__file__).resolve().parents[2]))

from bench.harness.cluster import Cluster, gain_privileges
from bench.harness.processes import run_all


def _on_loopback(command):
    held = hold_a_port()
    port = held.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [{"RANK": str(rank), "WORLD_SIZE": "2", **sharing_environment(rank)} for rank in (0, 1)]
    with held:
        run_all([(command, job | each) for each in ranks])


def main():
    gbit, command = float(sys.argv[1]), sys.argv[2:]
    gain_privileges()
    try:
        cluster = Cluster(2, gbit or None).__enter__()
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        print(f"The link cannot be emulated: {error}", file=sys.stderr)
        return _on_loopback(command)
    # NCCL_HOSTID has to differ between the ranks, so each sets its own.
    variables = sharing_environment(0) | {"NCCL_SOCKET_IFNAME": "eth0", "LINK_GBIT": str(gbit)}
    del variables["GROUP_RANK"]
    try:
        return cluster.run(command, environment=variables)
    finally:
        cluster.__exit__()


if __name__ == "__main__":
    main()
