"""Runs PyTorch's own backend suite, from the installed wheel, and prints each outcome as JSON.

    c10d_suite.py BACKEND PATTERN

The suite picks its tests by the backend's name. It is told "gloo", and then gets BACKEND wherever
it asks for that. Each test has fresh ranks, forked from this process to save the imports.
"""

import gc
import inspect
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import TEST_SKIPS

RANKS = 4
MANY_RANKS = 8  # for the tests that ask for more
SECONDS_A_TEST = 120
# The suite runs these with MPI alone.
ALL_TO_ALL = re.compile(r"test_all_to_all(?!.*cuda)")
# These compare the group's name with the one that the suite was told.
NAMED = re.compile(r"test_(get_backend|ddp_logging_data_cpu)")
# These expect Gloo's words for a timeout. They get ours to expect, and are otherwise unchanged.
TIMEOUTS = re.compile(r"test_(monitored_barrier|barrier_timeout)")
OUR_TIMEOUT = r"ranks? [\d, ]+ \(on .*\) (has|have) not made the call"


def load_suite(backend):
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS))
    from torch.testing._internal.distributed import distributed_test

    make_group, sleep = dist.distributed_c10d._new_process_group_helper, time.sleep

    def make_our_group(size, rank, members, name, *more, **options):
        return make_group(size, rank, members, name.replace("gloo", backend), *more, **options)

    dist.distributed_c10d._new_process_group_helper = make_our_group
    time.sleep = lambda seconds: sleep(0.005 if seconds == 0.1 else seconds)  # its barrier's pause

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            name = self._testMethodName
            distributed_test.BACKEND = backend if NAMED.match(name) else "gloo"
            if backend != "gloo" and TIMEOUTS.match(name):
                expect = self.assertRaisesRegex
                self.assertRaisesRegex = lambda kind, _: expect(kind, OUR_TIMEOUT)

    return Suite


def run_rank(suite, test, backend, rank, size, folder):
    os.environ.update(TEMP_DIR=str(folder), WORLD_SIZE=str(size))
    torch.manual_seed(0)
    case = suite(test.__name__)
    case.setUp()
    case.rank, case.file_name = rank, str(folder / "store")
    try:
        dist.init_process_group(
            backend, case.init_method, timedelta(seconds=60), world_size=size, rank=rank
        )
        case._barrier()
        test(case)
        case._barrier()
        dist.destroy_process_group()
        outcome = "passed"
    except (unittest.SkipTest, SystemExit) as skip:
        is_too_small = getattr(skip, "code", None) == TEST_SKIPS["small_worldsize"].exit_code
        outcome = "too few ranks" if is_too_small else "skipped"
    except BaseException:
        outcome = traceback.format_exc()
    (folder / f"outcome-{rank}").write_text(outcome)


def run_test(suite, name, backend, size=RANKS):
    test = getattr(suite, name)
    if backend != "gloo" and ALL_TO_ALL.match(name):
        test = inspect.unwrap(test)
    elif getattr(test, "__unittest_skip__", False):
        return "skipped"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir()
        fork = multiprocessing.get_context("fork").Process
        ranks = [
            fork(None, run_rank, args=(suite, test, backend, n, size, folder)) for n in range(size)
        ]
        deadline = time.monotonic() + SECONDS_A_TEST
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        files = [folder / f"outcome-{rank}" for rank in range(size)]
        outcomes = {file.read_text() if file.exists() else "died or hung" for file in files}
    if outcomes == {"too few ranks"} and size < MANY_RANKS:
        return run_test(suite, name, backend, MANY_RANKS)
    return "\n".join(sorted(outcomes))


if __name__ == "__main__":
    backend, pattern = sys.argv[1:]
    suite = load_suite(backend)
    names = [name for name in dir(suite) if re.fullmatch(f"test_({pattern})", name)]
    gc.freeze()  # or each rank would copy all of this process's objects
    print(json.dumps({name: run_test(suite, name, backend) for name in names}))
