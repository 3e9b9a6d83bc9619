"""PyTorch's own backend suite: whatever passes over Gloo must pass over Bucketline."""

import json
from pathlib import Path

import pytest

from ranks import run_python

QUICK = """
    all_gather_object_subgroup all_reduce_coalesced_full_group_min all_to_all
    all_to_all_single_unequal_split batch_isend_irecv_gloo_tags broadcast_full_group
    ddp_logging_data_cpu gather_checks get_backend get_future reduce_sum_twice scatter_checks
    new_subgroups_with_group_param send_recv_any_source sparse_all_reduce_sum
""".split()  # noqa: SIM905


def outcomes(backend, pattern):
    done = run_python(Path(__file__).with_name("c10d_suite.py"), backend, pattern, timeout=1200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_sample_of_it_passes():
    assert outcomes("bucketline", "|".join(QUICK)) == {f"test_{name}": "passed" for name in QUICK}


@pytest.mark.slow
def test_all_that_gloo_passes():
    ours = outcomes("bucketline", ".*")
    skipped = [name.removeprefix("test_") for name in ours if ours[name] == "skipped"]
    assert "passed" not in outcomes("gloo", "|".join(skipped)).values()
    assert len(ours) - len(skipped) >= 100
    assert {name: each for name, each in ours.items() if each not in ("passed", "skipped")} == {}
