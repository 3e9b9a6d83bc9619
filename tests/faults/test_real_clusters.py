"""Several hosts, containers and restarts."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench.harness.cluster import Cluster
from namespaces import needs_namespaces
from ranks import run_python

HERE = Path(__file__).parent


@needs_namespaces
def test_addresses_ipv6_slow_links_and_a_cut_cable(tmp_path):
    with Cluster(5) as cluster:
        command = [sys.executable, HERE / "on_five_hosts.py", tmp_path]
        cluster.run(command, timeout=200, environment={"PYTHONPATH": str(HERE.parents[1])})


def _with_outages(hosts, case, folder):
    with Cluster(hosts) as cluster:
        command = [sys.executable, HERE / "with_outages.py", case, folder]
        cluster.run(command, timeout=100, environment={"PYTHONPATH": str(HERE.parents[1])})


@needs_namespaces
def test_a_goodbye_outlasts_an_outage(tmp_path):
    _with_outages(2, "goodbye", tmp_path)


@needs_namespaces
@pytest.mark.parametrize("hosts", [(1, 1, 2), (2, 2)])
def test_all_ranks_name_those_of_a_host_that_is_cut_off(hosts, tmp_path):
    _with_outages(hosts, "cut_off", tmp_path)


@needs_namespaces
def test_shared_memory_needs_no_dev_shm():
    bench = f"{sys.executable} -m bucketline bench all_reduce -b 8M -e 8M -n 1 --transport shm"
    script = f"mount -t tmpfs -o size=4k,ro none /dev/shm && exec {bench}"
    subprocess.run(["unshare", "--mount", "sh", "-c", script], check=True, timeout=200)


def test_a_job_restarted_by_torchrun():
    forked = ("--start-method=fork", "--run-path")  # so that torch is imported only once
    done = run_python("--max-restarts=1", *forked, HERE / "restarted_job.py", under_torchrun=True)
    assert sorted(done.stdout.splitlines()) == [f"attempt 1 rank {r} sum 2.0" for r in (0, 1)]
    assert done.returncode == 0, done.stderr


@needs_namespaces
def test_a_host_that_is_lost_and_returns_under_torchrun(tmp_path):
    """The recipe of docs/clusters.md."""
    variables = {"PYTHONPATH": str(HERE.parents[1]), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with Cluster(2) as cluster:
        command = [sys.executable, HERE / "returning_host.py", tmp_path]
        printed = cluster.run(command, timeout=300, capture=True, environment=variables)
    assert printed == ["resumed at step 3, and ended with -6.0\n"] * 2
