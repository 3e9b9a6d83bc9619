"""What `lossless="auto"` sends over a slow emulated link, counted at the interface."""

import sys

import torch

from bench.harness.cluster import Cluster
from bench.harness.ranks import on_ranks
from bench.harness.traffic import interface_bytes
from bucketline import Communicator
from namespaces import needs_namespaces


def _share_sent():
    gradients = torch.randn(1 << 19).bfloat16().float()
    with Communicator() as comm:
        for _ in range(3):
            comm.all_reduce(gradients.clone())
        return interface_bytes(lambda: comm.all_reduce(gradients.clone())) / gradients.nbytes


@needs_namespaces
def test_auto_finds_out_that_the_link_is_slow(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    with Cluster(2, gbit=0.1) as cluster:
        assert max(on_ranks(cluster, _share_sent)) < 0.5
