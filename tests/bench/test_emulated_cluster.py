import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bench.harness.cluster import PAYLOAD_SHARE, Cluster
from namespaces import needs_namespaces
from ordering import await_true
from prerequisites import needs

ROOT = Path(__file__).parents[2]
PROBE = [sys.executable, str(Path(__file__).with_name("link_probe.py"))]
IMPORT_BENCH = {"PYTHONPATH": str(ROOT)}


def probe(cluster, *arguments):
    printed = cluster.run([*PROBE, *arguments], capture=True, timeout=60, environment=IMPORT_BENCH)
    return json.loads(printed[1])


def namespaces_in_use():
    """By its name, the path of each under its first process, which outlives the others."""
    found = {}
    for link in Path("/proc").glob("[0-9]*/ns/net"):
        try:
            found.setdefault(str(link.readlink()), link)
        except OSError:
            continue  # the process has just ended
    return found


@needs_namespaces
def test_links_are_no_faster_than_their_rate():
    # A busy machine only slows a link down. The first 128 KiB of the probe's 1 MiB pass at once.
    allowance = PAYLOAD_SHARE * 8 / 7 * 1.02
    with Cluster(2, gbit=0.1) as cluster:
        assert probe(cluster)["gbit"] < 0.1 * allowance
        assert probe(cluster, "0.05")["gbit"] < 0.05 * allowance


@needs_namespaces
@needs(shutil.which("wirefilter"), "vde-wirefilter")
def test_delay_is_added_each_way():
    # wirefilter counts whole milliseconds, so it can release a packet almost one early.
    with Cluster(2, delay_ms=20) as cluster:
        assert probe(cluster)["round_trip"] > 2 * 0.019


@needs_namespaces
def test_each_rank_has_a_namespace_of_its_own_with_no_way_out():
    script = 'echo "$RANK/$WORLD_SIZE $(readlink /proc/self/ns/net) $(ip route show default)"'
    with Cluster(4) as cluster:
        lines = [each.split() for each in cluster.run(["sh", "-c", script], ranks=3, capture=True)]
    ranks, namespaces = zip(*lines, strict=True)
    assert ranks == ("0/3", "1/3", "2/3")
    assert len({*namespaces, str(Path("/proc/self/ns/net").readlink())}) == 4


@needs_namespaces
def test_a_failed_or_stuck_rank_ends_the_run():
    with Cluster(2) as cluster:
        with pytest.raises(RuntimeError, match="rank 1 exited with status 7"):
            cluster.run(["sh", "-c", '[ "$RANK" = 1 ] && exit 7; sleep 60'])
        with pytest.raises(RuntimeError, match=r"ranks \[0, 1\] were still running"):
            cluster.run(["sleep", "60"], timeout=0.1)


@needs_namespaces
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(ending):
    script = "readlink /proc/self/ns/net /proc/$BENCH_CLUSTER_SWITCH/ns/net; exec sleep 60"
    with subprocess.Popen(
        [sys.executable, "-m", "bench.harness.cluster", "--ranks", "2", "--", "sh", "-c", script],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        # A test run in the background would pass on its habit of ignoring Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        made = {launcher.stdout.readline().strip() for _ in range(4)}
        in_use = namespaces_in_use()
        assert len(made) == 3 and made <= in_use.keys()
        # While a namespace is open, Linux cannot give its name to another test's.
        opened = [os.open(in_use[name], os.O_RDONLY) for name in made]
        os.kill(launcher.pid, ending)
        launcher.wait(30)
    await_true(lambda: made.isdisjoint(namespaces_in_use()))
    for descriptor in opened:
        os.close(descriptor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "ranks"), ((2, 0), "rate"), ((2, 1, 0.5), "whole number of milliseconds")],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Cluster(*arguments)
