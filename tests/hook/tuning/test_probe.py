"""The network probe, on links that exist only as arithmetic."""

import math
from unittest import mock

import pytest
import torch

from bucketline._hook.tuning import probe, stopwatch
from bucketline._planning.model.costs import Costs


class SimulatedLink:
    """Stands in for the communicator, the control messages and the clock at once."""

    world_size = 4
    hosts = (0, 1, 2, 3)
    gpu = mock.Mock(path="nccl")
    packing = 0.0  # seconds a byte, in a group of several tensors

    def __init__(self, latency, rate):
        self.latency, self.rate, self.now = latency, rate, 0.0

    @property
    def context(self):
        return self

    def favourite_algorithm(self, size):
        return "direct"

    def cost(self, size, algorithm):
        hops, volume = {"direct": (2, 1.5), "ring": (6, 1.5), "tree": (4, 4)}.get(algorithm, (6, 2))
        return hops * self.latency + volume * size / self.rate

    def run(self, collective, tensors, *, algorithm, **_):
        group = [tensors] if torch.is_tensor(tensors) else tensors
        size = sum(tensor.nbytes for tensor in group)
        self.now += self.cost(size, algorithm) + (size * self.packing if len(group) > 1 else 0)
        return mock.Mock()

    def combine(self, values, op):
        self.now += self.latency
        return list(values)

    def monotonic(self):
        return self.now


def probed(link, size, tensors, **options):
    with mock.patch.object(stopwatch, "time", link):
        return probe.probe(
            link,
            torch.device("cpu"),
            gradient_bytes=size,
            tensors=tensors,
            second_lane_from=0,
            **{"compression": None, "only_algorithm": None, **options},
        )


@pytest.mark.parametrize("latency", [5e-6, 1e-3, 50e-3])
@pytest.mark.parametrize("rate", [1.25e6, 1.25e8, 1e10])
def test_probing_keeps_to_its_time_and_finds_the_cost_on_any_link(latency, rate):
    link, size = SimulatedLink(latency, rate), 100 << 20
    network = probed(link, size, tensors=100)
    assert link.now < 3
    assert network.curves["direct"](size) == pytest.approx(link.cost(size, "direct"), rel=0.01)
    if latency < 0.01:
        assert len(network.curves) == 5


class LimitedLink(SimulatedLink):
    """A rate limiter lets `burst` bytes through at once. One message meets a stall."""

    def __init__(self, rate, burst, stall=0.0, stalled_size=4 << 20):
        super().__init__(25e-6, rate)
        self.burst, self.stall, self.empty_at = burst, stall, -math.inf
        self.stalled_size = stalled_size

    def run(self, collective, tensors, *, algorithm, **_):
        size = sum(each.nbytes for each in ([tensors] if torch.is_tensor(tensors) else tensors))
        earliest = self.now - self.burst / self.rate
        self.empty_at = max(self.empty_at, earliest) + self.cost(size, algorithm)
        self.now = max(self.now + self.cost(0, algorithm), self.empty_at)
        if size >= self.stalled_size:
            self.now, self.stall = self.now + self.stall, 0.0
        return mock.Mock()


@pytest.mark.parametrize(("burst", "stall"), [(32 << 10, 0), (1 << 20, 0), (128 << 10, 0.2)])
def test_neither_a_limiters_burst_nor_a_stall_sets_the_rate(burst, stall):
    link, size = LimitedLink(12.5e6, burst, stall), 4 << 20
    costs = Costs(probed(link, size, tensors=8))
    assert costs.sustained == pytest.approx(1.5 / link.rate, rel=0.03)
    assert costs.of(10 * size, "float32").total == pytest.approx(15 * size / link.rate, rel=0.05)


@pytest.mark.parametrize("stalled_size", [1 << 18, 1 << 20])
def test_a_stall_passes_neither_for_a_start_up_nor_for_a_gain_from_lanes(stalled_size):
    link = LimitedLink(30e6, burst=0, stall=0.03, stalled_size=stalled_size)
    network = probed(link, 4 << 20, tensors=8)
    expected = link.cost(stalled_size, "direct")
    assert network.curves["direct"](stalled_size) == pytest.approx(expected, rel=0.03)
    assert network.interference.transfers == pytest.approx(2, rel=0.03)


def test_codecs_are_timed_where_encoding_could_decide():
    def timed(rate, **options):
        return list(probed(SimulatedLink(5e-6, rate), 4 << 20, 1, **options).codec_curves)

    assert timed(1e9, codecs_from=0) == ["fp16", "int8"]
    assert timed(1e9, codecs_from=0, compression="int8") == ["int8", "fp16"]
    assert timed(1e9, codecs_from=1) == timed(1e7, codecs_from=0) == []


def test_a_named_algorithm_is_compared_with_the_favourite():
    def timed(name, **options):
        return list(
            probed(SimulatedLink(5e-6, 1e9), 4 << 20, 1, only_algorithm=name, **options).curves
        )

    assert timed("tree", tries_another=True) == ["tree", "direct"]
    assert timed("direct", tries_another=True) == timed("direct") == ["direct"]


def test_the_hierarchy_is_timed_only_where_there_are_levels():
    link = SimulatedLink(5e-6, 1e10)
    assert "hierarchical" not in probed(link, 1 << 20, tensors=1).curves
    link.hosts = (0, 0, 2, 2)
    network = probed(link, 1 << 20, tensors=1)
    assert network.hosts == 2 and "hierarchical" in network.curves


def test_over_nccl_only_its_own_all_reduce_is_timed():
    for has_levels in (False, True):
        assert probe._candidates(SimulatedLink(0, 1), "cuda", 1, has_levels) == ["nccl"]


@pytest.mark.parametrize("nccl_serves", [True, False])
def test_the_peer_transport_races_every_schedule_and_nccl_if_it_serves(nccl_serves):
    link = SimulatedLink(0, 1)
    link.gpu = mock.Mock(path="host slots", nccl_serves=nccl_serves)
    for has_levels, first in ((False, "ring"), (True, "hierarchical")):
        names = probe._candidates(link, "cuda", 1, has_levels)
        assert len(set(names)) == len(names) == 5 + has_levels + nccl_serves
        assert names[0] == first and (names[1] == "nccl") == nccl_serves


def test_packing_is_timed_where_a_group_has_several_buckets():
    link, size = SimulatedLink(5e-6, 1e10), 16 << 20
    link.packing = 1e-10
    fine, whole = (probed(link, size, tensors).curves["direct"] for tensors in (16, 1))
    assert fine(1 << 20) == pytest.approx(whole(1 << 20))
    assert fine(size) - whole(size) == pytest.approx(size * link.packing)
