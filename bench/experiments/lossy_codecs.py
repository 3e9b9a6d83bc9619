"""int8 and int4 on real gradients: their kernels' speed, and their bits on the wire."""

from collections.abc import Callable

import torch
import torch.distributed as dist

import bucketline
from bench.experiments.lossless.codec import gradients_of, time_builds
from bench.harness.cluster import Cluster
from bench.harness.ranks import on_ranks
from bench.harness.run import Run
from bench.harness.tables import Row
from bench.harness.traffic import interface_bytes
from bench.workloads import pretrained
from bench.workloads.pretrained import FineTuning

_CODECS = ("int8", "int4")
# The tuner times the network in the first steps.
_PLANNING_STEPS = 10


def speed(run: Run) -> None:
    data = gradients_of(pretrained.MINILM).view(torch.uint8).numpy().tobytes()
    results = {codec: time_builds(data, codec) for codec in _CODECS}
    rows: list[Row] = [
        {"Codec": codec, "Build": build, "Encode": there, "Decode": back, "Error": f"{error:.1%}"}
        for codec, builds in results.items()
        for build, (_, there, back, error) in builds.items()
    ]
    run.table("GB of MiniLM's float32 gradients a second, from memory and on one core", rows)
    if "avx2" in results["int4"]:
        run.at_least("int4's GB/s with AVX2, the slower way", 3, min(results["int4"]["avx2"][1:3]))


def _bits_a_value(make: Callable[[int], FineTuning]) -> tuple[float, float]:
    """By the hook's report and at the network interface. Each of 2 ranks sends a value once."""
    model = make(dist.get_rank())
    ddp = bucketline.wrap(model, compression="int4", init_sync=False)
    for _ in range(_PLANNING_STEPS):
        model.step(ddp)
    counted = interface_bytes(lambda: model.step(ddp))
    state = bucketline.state_of(ddp)
    reported = state.report().wire_bytes_per_step
    state.close()
    values = sum(each.numel() for each in model.parameters())
    return 8 * reported / values, 8 * counted / values


def bits_on_the_wire(run: Run) -> None:
    rows: list[Row] = []
    for model in (pretrained.RESNET, pretrained.MINILM):
        make = model.fetched()
        with Cluster(2, 1) as cluster:
            everyone = on_ranks(cluster, _bits_a_value, make)
        reported, counted = (sum(each) / 2 for each in zip(*everyone, strict=True))
        rows.append({"Model": model.name, "By our report": reported, "At the interface": counted})
        run.at_most(f"Bits a value at the interface: {model.name}", 4.7, counted)
    run.table("With int4, the bits that each of 2 hosts sends in a step for each weight", rows)
