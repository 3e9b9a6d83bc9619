"""Set-up survives stores that were used before, and ranks that die or are suspended in it."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fault_cases import expect_failure, kill_self_at

from bench.harness.cluster import Cluster
from bucketline import CollectiveTimeout, Communicator, PeerError, _core
from bucketline._comm import rendezvous
from bucketline._microbenchmark.job import group_over
from namespaces import needs_namespaces
from ordering import await_true, meet
from ranks import run_ranks

HERE = Path(__file__).parent


def _store():
    return dist.group.WORLD.get_group_store()


def _sum_of_ones(group=None, **options):
    with Communicator(group, **options) as comm:
        tensor = torch.ones(1)
        comm.all_reduce(tensor)
    return tensor.item()


def _change_size():
    rank = dist.get_rank()
    for size in (2, 3, 4, 2, 4, 4, 1, 3):
        if rank == 0:
            time.sleep(0.2)  # so that the others find the last attempt first
        if rank < size:
            assert _sum_of_ones(group_over(_store(), "job", rank, size), timeout=20) == size
        dist.barrier()


def test_a_job_grows_and_shrinks_on_one_store():
    run_ranks(4, _change_size)


def _restart_after_rank_0_was_killed():
    """Rank 2 plays the old job's rank 0, which dies while it waits for company."""
    rank = dist.get_rank()
    _store().set(f"pid/{rank}", str(os.getpid()))
    meet()
    if rank == 2:
        kill_self_at("waiting")
        Communicator(group_over(_store(), "job", 0, 2))
    old_rank_0 = Path("/proc", _store().get("pid/2").decode())
    await_true(lambda: not old_rank_0.exists())
    if rank == 0:
        time.sleep(0.4)  # so that rank 1 finds the old attempt first
    assert _sum_of_ones(group_over(_store(), "job", rank, 2)) == 2


def test_the_death_of_an_earlier_jobs_rank_0_is_no_failure():
    run_ranks(3, _restart_after_rank_0_was_killed, victims=[2])


def _one_is_killed(victim, stage, transport):
    if dist.get_rank() == victim:
        kill_self_at(stage)
    # The timeout is far beyond the test's own.
    expect_failure(
        lambda: Communicator(transport=transport, timeout=3600),
        PeerError,
        f"^rank {victim} died during set-up$",
        [victim],
    )


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize(
    ("stage", "transport"),
    [
        ("greeting", "shm"),
        ("locating", "shm"),
        ("connecting", "shm"),
        ("connecting", "tcp"),
        ("concluding", "shm"),
    ],
)
def test_a_killed_rank_is_named(victim, stage, transport):
    run_ranks(3, _one_is_killed, victim, stage, transport, victims=[victim], timeout=60)


def _killed_before_all_have_come(victim):
    meet()
    rank = dist.get_rank()
    if rank == 2:
        _store().wait(["named"])
        # To this rank, it may as well be an earlier job's failure.
        rendezvous.SHORTEST_SET_UP_SECONDS = 0
        expect_failure(lambda: Communicator(timeout=0.3), PeerError, "died", [victim])
        return
    if rank == victim:
        kill_self_at("waiting", until=_has_two_entries)
    expect_failure(lambda: Communicator(timeout=3600), PeerError, "died", [victim])
    _store().set("named", "")


def _has_two_entries(attempt):
    return _store().check([attempt._entry(0), attempt._entry(1)])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_while_it_waits_for_a_latecomer_is_named(victim):
    run_ranks(3, _killed_before_all_have_come, victim, victims=[victim], timeout=60)


@needs_namespaces
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_on_another_host_is_named(victim, tmp_path):
    with Cluster(3) as cluster:
        command = [sys.executable, HERE / "killed_on_a_host.py", str(victim), tmp_path / "store"]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2]))}
        said = cluster.run(command, timeout=100, capture=True, environment=environment)
    named = f"rank {victim} died during set-up"
    assert [each.strip() for each in said] == ["" if r == victim else named for r in range(3)]


def _one_hangs_before_connecting(transport):
    rendezvous.SHORTEST_SET_UP_SECONDS = 0
    if dist.get_rank() == 1:
        _core.Dispatcher = lambda *_, **__: time.sleep(600)
    dist.barrier()
    with pytest.raises(CollectiveTimeout, match=r"no connection with rank 1 .* on this host") as e:
        Communicator(transport=transport, timeout=2)
    assert "firewall" not in str(e.value)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_no_firewall_is_blamed_on_one_host(transport):
    run_ranks(2, _one_hangs_before_connecting, transport, victims=[1])


def _suspend_both(owner, name):
    """Rank 0 waits for rank 1, is suspended past the timeout, and wakes before rank 1 goes on."""
    rendezvous.SHORTEST_SET_UP_SECONDS = 0
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    original = getattr(owner, name)

    def delayed(*arguments, **options):
        time.sleep(0.3)
        os.kill(pids[0], signal.SIGSTOP)
        time.sleep(3.1)
        os.kill(pids[0], signal.SIGCONT)
        time.sleep(0.3)
        return original(*arguments, **options)

    if dist.get_rank() == 1:
        setattr(owner, name, delayed)
    assert _sum_of_ones(timeout=3) == 2


def _suspended(stage):
    _suspend_both(
        *{"meeting": (rendezvous, "describe_cores"), "connecting": (_core, "Dispatcher")}[stage]
    )


@pytest.mark.parametrize("stage", ["meeting", "connecting"])
def test_time_spent_suspended_does_not_count(stage):
    run_ranks(2, _suspended, stage)


@pytest.mark.parametrize("over_tcp", [False, True])
def test_a_probe_takes_only_a_closed_listener_for_a_death(over_tcp):
    endpoint = _core.Endpoint()
    address = ("127.0.0.1", endpoint.listen_on("127.0.0.1", 0, 0))
    address = address if over_tcp else (endpoint.listen_locally(),)
    probe = _core.LivenessProbe(*address)
    assert not any(probe.is_dead() for _ in range(10))
    endpoint.close()
    assert any(probe.is_dead() or time.sleep(0.01) for _ in range(3000))


def test_a_port_that_has_always_refused_may_be_a_firewalls_doing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        probe = _core.LivenessProbe(*closed.getsockname())
        assert not any(probe.is_dead() for _ in range(10))


class _CountingStore(dist.Store):
    def __init__(self, store):
        super().__init__()
        self.store, self.sizes = store, {}

    def set(self, key, value):
        self.store.set(key, value)

    def get(self, key):
        value = self.store.get(key)
        self.sizes[key] = len(value)
        return value

    def check(self, keys):
        return self.store.check(keys)

    def compare_set(self, key, expected, desired):
        return self.store.compare_set(key, expected, desired)


def _bytes_read_for_each_further_rank():
    os.sched_getaffinity = lambda _: set(range(256))
    socket.gethostname = lambda: "node-0123"
    rank, read = dist.get_rank(), []
    for size in (2, 6):
        store = _CountingStore(_store())
        if rank < size:
            _sum_of_ones(group_over(store, f"{size}", rank, size), transport="tcp")
        read.append(sum(store.sizes.values()))
    return (read[1] - read[0]) / 4


def test_a_rank_reads_little_about_each_other_rank():
    """At 1,024 ranks the store sends a million times this."""
    assert 0 < run_ranks(6, _bytes_read_for_each_further_rank)[1] < 150


def _keepalive():
    def kept_alive():
        listing = subprocess.check_output(["ss", "-Htnop", "state", "established"], text=True)
        own = [line for line in listing.splitlines() if f"pid={os.getpid()}," in line]
        return sum("timer:(keepalive," in line for line in own)

    with Communicator(transport="tcp", lanes=2) as comm:
        comm.barrier(lane=0)
        # The monitor's, and the used lane's. Another timer is shown until all is acknowledged.
        await_true(lambda: kept_alive() == 2)
        dist.barrier()


@needs_namespaces  # for iproute2
def test_idle_connections_are_kept_alive():
    run_ranks(2, _keepalive)
