"""A trace and a link, fitted to each other and to what the emulated cluster can carry."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.cluster import PAYLOAD_SHARE, wire_seconds
from bench.harness.replay import Replay
from bench.harness.trained_replay import TrainedReplay
from bench.harness.training_job import Job, Way
from bucketline._planning import Prediction, make_plan, predict
from bucketline._planning.formats.trace_file import Layer, load_layers, workload_of
from bucketline._planning.model.links import Link, link_network

RANKS = 4
TRANSFORMER, RESNET, LSTM = SHIPPED_TRACES = [
    Path(__file__).parents[1] / "traces" / f"{name}.csv"
    for name in ("transformer", "resnet", "lstm")
]
# What `bucketline simulate` assumes of a link whose latency is not given.
_LATENCY_US = 25


@dataclass(frozen=True)
class Scenario:
    name: str
    layers: list[Layer]
    gbit: float
    ranks: int = RANKS
    ranks_per_host: int = 1
    delay_ms: int = 0

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def compute(self) -> float:
        return sum(layer.forward + layer.backward for layer in self.layers)

    @property
    def wire(self) -> float:
        """Under a flat ring."""
        return wire_seconds(self.bytes, self.gbit, self.ranks)

    def replayed(self, ways: dict[str, Way], turns: int, tunes_ddp: bool = True) -> Job:
        return Job(partial(Replay.calibrated, self.layers), ways, turns, self.gbit, tunes_ddp)

    def trained(self, ways: dict[str, Way], turns: int, parameters: int = 0) -> Job:
        """With clipping and an optimizer, and at least so many parameters."""
        make = partial(TrainedReplay, self.layers, parameters=parameters)
        return Job(make, ways, turns, self.gbit)

    def predict(self, plan: str = "auto", rest: float = 0.0, **options: Any) -> Prediction:
        """What the simulator says, given the trace, the link and the time outside the layers."""
        link = Link.of(self.gbit * PAYLOAD_SHARE, _LATENCY_US + self.delay_ms * 1e3)
        workload = dataclasses.replace(workload_of(self.layers, self.name), rest=rest)
        network = link_network(self.ranks, link, self.ranks_per_host)
        return predict(workload, network, make_plan(workload, network, plan, lanes=2, **options))


def scaled(path: Path, gbit: float, nbytes: float, max_compute: float, **cluster: int) -> Scenario:
    """The trace with so many bytes of gradients, sped up if it is longer than `max_compute`."""
    whole = Scenario(path.stem, load_layers(path), gbit)
    time_scale, byte_scale = min(1.0, max_compute / whole.compute), nbytes / whole.bytes
    layers = [
        Layer(name, forward * time_scale, backward * time_scale, 4 * round(size * byte_scale / 4))
        for name, forward, backward, size, *_ in whole.layers
    ]
    return Scenario(path.stem, layers, gbit, **cluster)


def fit(path: Path, ratio: float, max_compute: float, max_gbit: float, **cluster: int) -> Scenario:
    """The link on which the wire takes `ratio` times as long as compute.

    The gradients shrink if they would need a link faster than `max_gbit`.
    """
    whole = Scenario(path.stem, load_layers(path), 1.0, **cluster)
    gbit = whole.wire / (ratio * min(whole.compute, max_compute))
    nbytes = whole.bytes * min(1.0, max_gbit / gbit)
    return scaled(path, min(gbit, max_gbit), nbytes, max_compute, **cluster)
