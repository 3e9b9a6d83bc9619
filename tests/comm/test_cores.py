"""How many cores the ranks have, and whether they outnumber them."""

import os

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline._comm import rendezvous
from bucketline._comm.rendezvous.cores import is_crowded, usable_cores
from bucketline._comm.rendezvous.machine import cache_sizes
from bucketline._comm.rendezvous.quotas import read_quotas
from ranks import run_ranks


def rank(allowed=range(4), *, machine="a", quotas=None, local_ranks=1):
    return {
        "machine": machine,
        "present": 4,
        "allowed": sum(1 << core for core in allowed),
        "quotas": [{"cgroup": name, "cores": cores} for name, cores in (quotas or {}).items()],
        "local_ranks": local_ranks,
    }


@pytest.mark.parametrize(
    ("ranks", "cores", "crowded"),
    [
        ([rank()] * 4, 4, False),
        ([rank()] * 5, 4, True),
        ([rank([0]), rank([1])], 2, False),
        ([rank([0]), rank([0])], 1, True),
        ([rank(quotas={1: 1.5})] * 2, 1.5, True),
        ([rank(quotas={1: 1}), rank(quotas={2: 1})], 2, False),
        ([rank(quotas={1: 0.5}), rank(quotas={2: 3})], 3.5, True),
        ([rank(quotas={1: 1}), rank()], 4, False),
        ([rank(quotas={1: 1.5, 2: 1}), rank(quotas={1: 1.5, 3: 1})], 1.5, True),
        ([rank(quotas={1: 3, 2: 1}), rank(quotas={1: 3, 3: 1})], 2, False),
        ([rank(local_ranks=8)] * 2, 4, True),
        ([rank([0], local_ranks=8), rank([1], local_ranks=8)], 2, False),
    ],
)
def test_one_machine(ranks, cores, crowded):
    assert (usable_cores(ranks), is_crowded(ranks)) == (cores, crowded)


def test_each_machine_has_cores_of_its_own():
    assert not is_crowded([rank()] * 4 + [rank(machine="b")] * 4)
    assert is_crowded([rank()] + [rank(machine="b")] * 5)


V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("cgroups", "root", "kind", "limits", "expected"),
    [
        ("0::/", "/", V2, {".": 150}, {".": 1.5}),
        ("0::/a/b/c", "/", V2, {"a": 300, "a/b": None, "a/b/c": 50}, {"a": 3, "a/b/c": 0.5}),
        ("0::/a", "/", V2, {"a": None, "other": 100}, {}),
        ("0::/../outside", "/", V2, {".": 100}, {}),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/y", "/", V1, {"a": 200, "a/b": None}, {"a": 2}),
        ("2:cpu,cpuacct:/docker/id/a", "/docker/id", V1, {".": 200, "a": 100}, {".": 2, "a": 1}),
        ("", "/", V2, {".": 100}, {}),
    ],
)
def test_quotas_are_read_from_every_enclosing_group(
    cgroups, root, kind, limits, expected, tmp_path
):
    mount = tmp_path / "control groups"
    for name, limit in limits.items():
        (mount / name).mkdir(parents=True, exist_ok=True)
        if kind == V2:
            (mount / name / "cpu.max").write_text(f"{limit or 'max'} 100\n")
        else:
            (mount / name / "cpu.cfs_quota_us").write_text(f"{limit or -1}\n")
            (mount / name / "cpu.cfs_period_us").write_text("100\n")
    (tmp_path / "cgroup").write_text(cgroups)
    escaped = str(mount).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(
        "30 25 0:26 / /elsewhere rw - cgroup cgroup rw,cpuset\n"
        f"31 25 0:27 {root} {escaped} rw,nosuid shared:9 - {kind}\n"
    )
    assert read_quotas(tmp_path) == [
        {"cgroup": (mount / name).stat().st_ino, "cores": cores} for name, cores in expected.items()
    ]


@pytest.mark.parametrize(
    ("levels", "kib"),
    [
        ([(1, "32K"), (1, "32K"), (2, "1280K"), (3, "49152K")], [1280, 49152]),
        ([(1, "64K"), (2, "4096K")], [4096, 4096]),
        ([(1, None), (2, None)], [0, 0]),
        ([], [0, 0]),
    ],
)
def test_cache_sizes(tmp_path, levels, kib):
    for index, (level, size) in enumerate(levels):
        folder = tmp_path / f"cpu{min(os.sched_getaffinity(0))}" / "cache" / f"index{index}"
        folder.mkdir(parents=True)
        (folder / "level").write_text(f"{level}\n")
        if size:
            (folder / "size").write_text(f"{size}\n")
    assert cache_sizes(tmp_path) == [1024 * each for each in kib]


def _calls_with_unequal_caches():
    rendezvous.cache_sizes = lambda: [(256 << 10, 2 << 20)[dist.get_rank()], 8 << 20]
    with bucketline.Communicator() as comm:
        # On both sides of the size from which blocks shrink, and with one rank on each side.
        for count in (1 << 16, 3 << 16, 1 << 20):
            share, whole = torch.arange(count), torch.zeros(2, count, dtype=torch.int64)
            comm.gather(whole if comm.rank == 0 else None, share)
            comm.all_reduce(whole)
            assert torch.equal(whole, share.expand(2, -1))
            comm.scatter(share, 2 * whole if comm.rank == 0 else None)
            assert torch.equal(share, 2 * torch.arange(count))


def test_ranks_with_unequal_caches_agree_on_their_blocks():
    run_ranks(2, _calls_with_unequal_caches)
