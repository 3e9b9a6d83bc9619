"""The network probe, on links that exist only as arithmetic."""

from unittest import mock

import pytest
import torch

from bucketline._ddp import probe


class SimulatedLink:
    """Stands in for the communicator, the control messages and the clock at once."""

    world_size = 4
    _paths = mock.Mock(**{"host.choose.return_value": "direct"})

    def __init__(self, latency, rate):
        self.latency, self.rate, self.now = latency, rate, 0.0

    def cost(self, size, algorithm):
        hops, volume = {"direct": (2, 1.5), "ring": (6, 1.5), "tree": (4, 4)}.get(algorithm, (6, 2))
        return hops * self.latency + volume * size / self.rate

    def all_reduce(self, tensor, *, algorithm, **_):
        self.now += self.cost(tensor.nbytes, algorithm)
        return mock.Mock()

    def combine(self, values, op):
        self.now += self.latency
        return list(values)

    def monotonic(self):
        return self.now


@pytest.mark.parametrize("latency", [5e-6, 1e-3, 50e-3])
@pytest.mark.parametrize("rate", [1.25e6, 1.25e8, 1e10])
def test_probing_keeps_to_its_time_and_finds_the_cost_on_any_link(latency, rate):
    link, size = SimulatedLink(latency, rate), 100 << 20
    with mock.patch.object(probe, "time", link):
        network = probe.probe(
            link,
            link,
            torch.device("cpu"),
            gradient_bytes=size,
            only_algorithm=None,
            compression=None,
            second_lane_from=0,
        )
    assert link.now < 3
    assert network.curves["direct"](size) == pytest.approx(link.cost(size, "direct"), rel=0.01)
    if latency < 0.01:
        assert len(network.curves) == 5
