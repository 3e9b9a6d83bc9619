"""Faults in a job with shared memory and TCP, where the culprit is no peer of some ranks."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from fault_cases import CULPRIT, expect_failure

from bucketline import CollectiveTimeout, Communicator, MismatchError, PeerError
from ordering import meet
from pretended_hosts import pretend_hosts
from ranks import run_ranks

HOSTS = (0, 1, 0, 1, 0)


def _lost(ending, codec):
    pretend_hosts(HOSTS)
    comm, tensor = Communicator(timeout=2.5), torch.zeros(1_000_000)

    def step():
        comm.all_reduce(tensor, algorithm="hierarchical", compression=codec)

    step()
    meet()
    if dist.get_rank() == CULPRIT:
        threading.Timer(0.05, os.kill, (os.getpid(), ending)).start()
        while True:
            step()
    if ending == signal.SIGKILL:
        expect_failure(step, PeerError, f"rank {CULPRIT} .* died")
    else:
        expect_failure(step, CollectiveTimeout, f"rank {CULPRIT} .* does not answer")
    comm.close()


@pytest.mark.parametrize(("ending", "codec"), [(signal.SIGKILL, "int8"), (signal.SIGSTOP, None)])
def test_every_rank_names_the_one_that_is_lost(ending, codec):
    run_ranks(len(HOSTS), _lost, ending, codec, victims=[CULPRIT])


def _mismatches():
    pretend_hosts(HOSTS)
    # The second pair of sizes takes different forms of the algorithm.
    for usual, odd in [(3, 4), (500_000, 4)]:
        with Communicator(timeout=60) as comm:
            tensor = torch.zeros(odd if comm.rank == CULPRIT else usual)
            meet()
            with pytest.raises(MismatchError, match=f"rank {CULPRIT} has"):
                comm.all_reduce(tensor, algorithm="hierarchical")


def test_a_mismatch_stops_every_rank():
    run_ranks(len(HOSTS), _mismatches)
