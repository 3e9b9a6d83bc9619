"""Several hosts on one machine: a network namespace for each, joined by rate-limited links.

    python -m bench.harness.cluster --ranks 4 --gbit 1 -- python -m bucketline bench all_reduce
    python -m bench.harness.cluster --hosts 3 1 --gbit 1 -- python -m bucketline bench all_reduce

It needs iproute2, util-linux, and root or unprivileged user namespaces. Added delay also needs
root, and Debian's vde-switch and vde-wirefilter.
The namespaces have no names and no way out. Each lives only as long as a child process, so none
is left behind, even by SIGKILL, and several clusters can run at once.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bench.harness.processes import child, run_all

# The share of a link's rate that TCP's payload gets.
PAYLOAD_SHARE = 1448 / 1514

_SWITCH_VARIABLE = "BENCH_CLUSTER_SWITCH"
_HOST_VARIABLE = "GROUP_RANK"
_SUBNET = "10.77.0"
_MAX_RANKS = 250
_BURST_KIB = 128


class UnavailableError(RuntimeError):
    """This machine, or this user, lacks what a measurement needs."""


class Cluster:
    """`ranks` is a number of hosts with one rank each, or how many ranks each host has.

    The ranks of a host share its link, and can share memory.
    `gbit` is each link's rate in each direction, headers included; None leaves it unlimited.
    A link that was idle lets `burst_kib` through at once. Fast links need a large burst.

    `delay_ms` is added to every packet's way from one host to another. The program that adds it
    counts in whole milliseconds, and two cores carry about 200 Mbit/s a link through it.
    """

    def __init__(
        self,
        ranks: int | Sequence[int],
        gbit: float | None = None,
        delay_ms: int = 0,
        burst_kib: int = _BURST_KIB,
    ) -> None:
        self.ranks = ranks if isinstance(ranks, int) else sum(ranks)
        if not 1 <= self.ranks <= _MAX_RANKS:
            raise ValueError(f"ranks must be from 1 to {_MAX_RANKS}; got {self.ranks}")
        self.shape = (1,) * ranks if isinstance(ranks, int) else tuple(ranks)
        if min(self.shape) < 1:
            raise ValueError(f"every host needs a rank; got {list(self.shape)}")
        if delay_ms < 0 or delay_ms != int(delay_ms):
            raise ValueError(f"the delay must be a whole number of milliseconds; got {delay_ms}")
        _shaping(gbit, burst_kib)
        self._gbit, self._delay_ms, self._burst_kib = gbit, delay_ms, burst_kib
        self._resources = contextlib.ExitStack()
        self._hosts: list[int] = []
        self._switch = 0
        self._port = 29500

    def __enter__(self) -> "Cluster":
        tools = ["ip", "tc", "nsenter", "unshare", "setpriv"]
        tools += ["vde_switch", "wirefilter"] if self._delay_ms else []
        if missing := [tool for tool in tools if shutil.which(tool) is None]:
            raise UnavailableError(f"the emulated cluster needs {', '.join(missing)}")
        with self._resources:
            self._switch = self._new_namespace()
            _configure(self._switch, "ip", "link add switch up type bridge")
            self._hosts = [self._new_namespace() for _ in self.shape]
            for number in range(len(self.shape)):
                self._connect(number)
            self.set_rate(self._gbit)
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def set_rate(self, gbit: float | None) -> None:
        for number, host in enumerate(self._hosts):
            _limit_link(host, self._switch, number, gbit, self._burst_kib)

    def cap_flows(self, gbit: float) -> None:
        """Limits each TCP connection between two hosts, as clouds do, until the next set_rate()."""
        if len(self._hosts) != 2 or self._gbit is None:
            raise ValueError("capped flows need two hosts and a rate")
        link, flow = (
            f"{round(rate * 1e9)}bit burst 128k cburst 128k" for rate in (self._gbit, gbit)
        )
        # Connections differ in the port of the second host, which dials. Linux gives it even ones.
        for host, port_bits in zip(self._hosts, (0x1FE, 0x1FE << 16), strict=True):
            u32 = "filter add dev eth0 parent 1: protocol ip prio 1"
            commands = [
                "qdisc del dev eth0 root",
                "qdisc add dev eth0 root handle 1: htb",
                f"class add dev eth0 parent 1: classid 1:1 htb quantum 65536 rate {link}",
                f"{u32} handle 2: u32 divisor 256",
                f"{u32} u32 match u32 0 0 hashkey mask {port_bits:#x} at 20 link 2:",
            ]
            for number in range(256):
                leaf = f"1:{0x100 + number:x}"
                commands += [
                    f"class add dev eth0 parent 1:1 classid {leaf} htb quantum 65536 rate 100kbit "
                    f"ceil {flow}",
                    f"{u32} u32 ht 2:{number:x}: match u32 0 0 flowid {leaf}",
                ]
            _configure(host, "tc", *commands)

    def set_congestion_control(self, name: str) -> None:
        """For later connections between the hosts, in place of the machine's default."""
        for host in self._hosts:
            _configure(host, "ip", f"route change {_SUBNET}.0/24 dev eth0 congctl {name}")

    def run(
        self,
        command: Sequence[str],
        *,
        ranks: int | None = None,
        timeout: float = 3600,
        capture: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Runs `command` as the first `ranks` ranks, with the variables that torchrun would set.

        With `capture`, returns what each rank printed. Raises RuntimeError if any rank fails.
        """
        count = self.ranks if ranks is None else ranks
        places = [number for number in range(len(self._hosts)) for _ in range(self.shape[number])]
        if not 1 <= count <= len(places):
            raise ValueError(f"cannot run {count} ranks on {len(self._hosts)} running hosts")
        del places[count:]
        self._port += 1
        variables = {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": _address(0),
            "MASTER_PORT": str(self._port),
            "GLOO_SOCKET_IFNAME": "eth0",
            # The store warns of every address that has no host name.
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            _SWITCH_VARIABLE: str(self._switch),
        }
        launches = []
        for rank, number in enumerate(places):
            own = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank - places.index(number)),
                "LOCAL_WORLD_SIZE": str(places.count(number)),
                _HOST_VARIABLE: str(number),
            }
            inside = _inside(self._hosts[number])
            launches.append(([*inside, *command], {**variables, **own, **(environment or {})}))
        return run_all(launches, timeout, capture)

    def _new_namespace(self) -> int:
        """Returns the id of the process that keeps the namespace alive."""
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = self._resources.enter_context(child(command, **pipes))
        assert holder.stdout is not None and holder.stderr is not None
        if not holder.stdout.readline():
            cause = holder.stderr.read().decode().strip()
            raise UnavailableError(f"the emulated cluster needs root or user namespaces ({cause})")
        return holder.pid

    def _connect(self, number: int) -> None:
        host, port = self._hosts[number], f"port{number}"
        _configure(self._switch, "ip", f"link add {port} up type veth peer name eth0 netns {host}")
        _configure(
            host,
            "ip",
            f"link set eth0 address {_mac(number)} addrgenmode none",
            f"address add {_address(number)}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            # Linux's neighbour table is shared by all namespaces, and limits only what it learns.
            *(
                f"neighbour add {_address(peer)} lladdr {_mac(peer)} dev eth0 nud permanent"
                for peer in range(len(self.shape))
            ),
        )
        if self._delay_ms:
            self._delay(number)
        else:
            _configure(self._switch, "ip", f"link set {port} master switch")

    def _delay(self, number: int) -> None:
        """Puts a delaying program between the host's port and the switch. It needs no netem."""
        near, far, bridge = f"near{number}", f"far{number}", f"join{number}"
        _configure(
            self._switch,
            "ip",
            f"link add {bridge} up type bridge",
            f"tuntap add {near} mode tap",
            f"tuntap add {far} mode tap",
            f"link set port{number} master {bridge}",
            f"link set {near} master {bridge} up",
            f"link set {far} master switch up",
        )
        socket = Path(self._resources.enter_context(tempfile.TemporaryDirectory())) / "hub"
        self._serve("vde_switch", "--hub", "--tap", near, "--sock", str(socket))
        _wait_until((socket / "ctl").exists, "vde_switch")
        # A packet crosses two links, one in each direction, so only one direction delays.
        self._serve("wirefilter", "-v", f"{socket}:tap://{far}", "-d", f"LR{self._delay_ms:g}")
        show = [*_inside(self._switch), "bridge", "link", "show", "dev", far]
        _wait_until(lambda: b"forwarding" in subprocess.check_output(show), "wirefilter")

    def _serve(self, *command: str) -> None:
        # Both programs stop at the end of their input.
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        launch = child([*_inside(self._switch), *command], stdin=subprocess.PIPE, **quiet)
        self._resources.enter_context(launch)


def wire_seconds(nbytes: float, gbit: float, hosts: int) -> float:
    """The least time that an all-reduce needs on each host's link."""
    return 2 * (hosts - 1) / hosts * nbytes * 8 / (gbit * 1e9 * PAYLOAD_SHARE)


def gain_privileges() -> None:
    """Lets a user who is not root make clusters, by restarting this program in a user namespace.

    Where the system allows no such namespace, it only returns.
    """
    # Debian keeps tc where only root looks for programs.
    os.environ["PATH"] += ":/usr/sbin:/sbin"

    def may_unshare(*options: str) -> bool:
        command = ["unshare", *options, "--net", "true"]
        return subprocess.run(command, capture_output=True).returncode == 0

    if shutil.which("unshare") and not may_unshare() and may_unshare("--map-root-user"):
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.orig_argv[1:]])


def set_own_rate(gbit: float | None) -> None:
    """Called by a rank of a cluster, changes the rate of its host's link. One of them does it."""
    if os.environ["LOCAL_RANK"] == "0":
        switch, number = (int(os.environ[name]) for name in (_SWITCH_VARIABLE, _HOST_VARIABLE))
        _limit_link(os.getpid(), switch, number, gbit)


def set_own_port(*, is_connected: bool) -> None:
    """Called by a rank, makes the switch drop its host's packets or pass them again."""
    switch, number = (int(os.environ[name]) for name in (_SWITCH_VARIABLE, _HOST_VARIABLE))
    bridge = "master switch" if is_connected else "nomaster"
    _configure(switch, "ip", f"link set port{number} {bridge}")


def _limit_link(
    host: int, switch: int, number: int, gbit: float | None, burst_kib: int = _BURST_KIB
) -> None:
    for namespace, device in ((host, "eth0"), (switch, f"port{number}")):
        _configure(namespace, "tc", f"qdisc replace dev {device} root {_shaping(gbit, burst_kib)}")


def _shaping(gbit: float | None, burst_kib: int) -> str:
    if gbit is None:
        return "noqueue"
    if not 1e-4 <= gbit <= 1000:
        raise ValueError(f"the rate must be from 0.0001 to 1000 Gbit/s; got {gbit}")
    # The queue is long enough for TCP never to lose a packet in it.
    return f"tbf rate {round(gbit * 1e9)}bit burst {burst_kib}k limit 64m"


def _configure(namespace: int, tool: str, *commands: str) -> None:
    batch = [*_inside(namespace), tool, "-batch", "-"]
    result = subprocess.run(batch, input="\n".join(commands), text=True, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"{tool} failed on {commands[0]!r}: {' '.join(result.stderr.split())}")


def _wait_until(is_ready: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 10
    while not is_ready():
        if time.monotonic() > deadline:
            raise RuntimeError(f"{what} did not start within 10 s")
        time.sleep(0.02)


def _inside(process: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{process}/ns/net", "--"]


def _address(number: int) -> str:
    return f"{_SUBNET}.{number + 1}"


def _mac(number: int) -> str:
    return f"02:00:00:00:00:{number + 1:02x}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--ranks", type=int, default=4, help="each on a host of its own")
    shape.add_argument("--hosts", type=int, nargs="+", metavar="RANKS", help="the ranks of each")
    parser.add_argument("--gbit", type=float, help="each link's rate (default: unlimited)")
    parser.add_argument("--delay-ms", type=int, default=0, help="from one host to another")
    parser.add_argument("command", nargs="+", help="what each rank runs")
    arguments = parser.parse_args()
    gain_privileges()
    try:
        with Cluster(
            arguments.hosts or arguments.ranks, arguments.gbit, arguments.delay_ms
        ) as cluster:
            cluster.run(arguments.command)
    except (RuntimeError, ValueError) as error:
        print(f"cluster: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
