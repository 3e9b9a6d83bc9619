"""A trace and a link, fitted to each other and to what the emulated cluster can carry."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bench.harness.cluster import PAYLOAD_SHARE
from bench.harness.replay_job import Case
from bucketline._planning import Prediction, make_plan, predict
from bucketline._planning.formats.trace_file import Layer, load_layers, workload_of
from bucketline._planning.model.links import Link, link_network

RANKS = 4
# What `bucketline simulate` assumes of a link whose latency is not given.
_LATENCY_US = 25


@dataclass(frozen=True)
class Scenario:
    name: str
    layers: list[Layer]
    gbit: float
    time_scale: float = 1.0
    byte_scale: float = 1.0
    delay_ms: int = 0
    ranks: int = RANKS
    ranks_per_host: int = 1
    parameters: int | None = None  # as in a Case

    @cached_property
    def compute(self) -> float:
        return sum(layer.forward + layer.backward for layer in self.layers)

    @cached_property
    def wire(self) -> float:
        """Under a flat ring."""
        return _wire_seconds(self.layers, self.gbit, self.ranks)

    def case(self, wrapper: str, steps: int, keep: Path | None = None, **options: Any) -> Case:
        label = "-".join(
            [self.name, f"{self.wire / self.compute:.2g}", *map(str, options.values())]
        )
        stem = keep and keep / label
        return Case(self.layers, self.gbit, wrapper, options, steps, stem, self.parameters)

    def predict(self, plan: str = "auto", rest: float = 0.0, **options: Any) -> Prediction:
        """What the simulator says, given the trace, the link and the time outside the layers."""
        link = Link.of(self.gbit * PAYLOAD_SHARE, _LATENCY_US + self.delay_ms * 1e3)
        workload = dataclasses.replace(workload_of(self.layers, self.name), rest=rest)
        network = link_network(self.ranks, link, self.ranks_per_host)
        return predict(workload, network, make_plan(workload, network, plan, lanes=2, **options))

    def describe(self) -> dict[str, Any]:
        return {
            "trace": self.name,
            "time scale": self.time_scale,
            "byte scale": self.byte_scale,
            "Gbit/s": self.gbit,
            "wire/compute": self.wire / self.compute,
        }


def fit(
    path: Path,
    ratio: float,
    max_compute: float,
    max_gbit: float,
    delay_ms: int = 0,
    ranks: int = RANKS,
    ranks_per_host: int = 1,
) -> Scenario:
    """The link on which the wire takes `ratio` times as long as compute.

    A trace longer than `max_compute` is sped up, and its gradients shrink if they would need a link
    faster than `max_gbit`.
    """
    layers = load_layers(path)
    compute = sum(layer.forward + layer.backward for layer in layers)
    time_scale = min(1.0, max_compute / compute)
    gbit = _wire_seconds(layers, 1.0, ranks) / (ratio * compute * time_scale)
    byte_scale = min(1.0, max_gbit / gbit)
    scaled = [
        Layer(name, forward * time_scale, backward * time_scale, 4 * round(size * byte_scale / 4))
        for name, forward, backward, size, _ in layers
    ]
    gbit = min(gbit, max_gbit)
    return Scenario(
        path.stem, scaled, gbit, time_scale, byte_scale, delay_ms, ranks, ranks_per_host
    )


def _wire_seconds(layers: list[Layer], gbit: float, ranks: int) -> float:
    sent = 2 * (ranks - 1) / ranks * sum(layer.bytes for layer in layers)
    return sent * 8 / (gbit * 1e9 * PAYLOAD_SHARE)
