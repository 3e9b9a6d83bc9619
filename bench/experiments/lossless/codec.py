"""The codec alone on real gradients, beside general compressors if they are installed."""

import importlib
import importlib.util
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from bench.harness.cluster import UnavailableError
from bench.harness.processes import ROOT
from bench.harness.run import Run
from bench.harness.tables import KIB, MIB, Row
from bench.workloads import pretrained

_PROGRAM = ROOT / "build" / "dev" / "bench" / "codec_speed"
# More than a last-level cache holds.
_LEAST_BYTES = 128 * MIB
_PEER_BYTES = 32 * MIB
_ZEROS = "Zeros"

# How to pack, how to unpack, and the size of a block.
Peer = tuple[Callable[[Any], Any], Callable[[Any], Any], int]


def gradients_of(model: pretrained.Pretrained, ranks: int = 1) -> torch.Tensor:
    """Without the embeddings, whose zeros would flatter the speed."""
    trainee = model.fetched()(0)
    for _ in range(ranks):
        trainee().backward()
    layers = (each for name, each in trainee.named_parameters() if "embeddings" not in name)
    return torch.cat([each.grad.flatten() for each in layers if each.grad is not None])


def _samples() -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each says whether the target holds for it."""
    yield "MiniLM, float32", gradients_of(pretrained.MINILM), True
    autocast = gradients_of(pretrained.MINILM_AUTOCAST)
    yield "MiniLM, autocast", autocast, True
    yield "MiniLM, bfloat16", autocast.bfloat16(), True
    yield "MiniLM, float16", (autocast * 1024).half(), False
    yield "resnet-50, autocast", gradients_of(pretrained.RESNET_AUTOCAST), True
    yield "MiniLM, autocast, sum of 4", gradients_of(pretrained.MINILM_AUTOCAST, 4), False
    yield _ZEROS, torch.zeros(MIB), False


def _peers() -> Iterator[tuple[str, Peer]]:
    if importlib.util.find_spec("zstandard"):
        zstd = importlib.import_module("zstandard")
        packer, unpacker = zstd.ZstdCompressor(level=1), zstd.ZstdDecompressor()
        yield "zstd -1", (packer.compress, unpacker.decompress, 256 * KIB)
    if importlib.util.find_spec("lz4"):
        lz4 = importlib.import_module("lz4.block")
        yield "lz4", (lz4.compress, lz4.decompress, 256 * KIB)
    if importlib.util.find_spec("zipnn"):
        zipnn = importlib.import_module("zipnn").ZipNN(bytearray_dtype="float32", threads=1)
        yield "ZipNN", (zipnn.compress, zipnn.decompress, 4 * MIB)


def _time_peer(peer: Peer, data: bytes) -> list[float]:
    pack, unpack, block = peer
    # ZipNN overwrites what it packs.
    blocks = [bytearray(data[at : at + block]) for at in range(0, len(data), block)]
    start = time.perf_counter()
    packed = list(map(pack, blocks))
    middle = time.perf_counter()
    size = sum(len(unpack(each)) for each in packed)
    seconds = middle - start, time.perf_counter() - middle
    return [size / sum(map(len, packed)), *(size / each / 1e9 for each in seconds)]


def time_builds(data: bytes, codec: str) -> dict[str, list[float]]:
    """The figures of bench/native/codec_speed.cpp by build. `codec` is its second argument."""
    if not _PROGRAM.exists():
        raise UnavailableError(f"{_PROGRAM.name} is not built; `make bench` builds it")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data * -(-_LEAST_BYTES // len(data)))
        printed = subprocess.check_output([_PROGRAM, file.name, codec], text=True)
    lines = map(str.split, printed.splitlines())
    return {build: list(map(float, figures)) for build, *figures in lines}


def speed(run: Run) -> None:
    rows: list[Row] = []
    slowest, zeros = [], []
    for name, values, has_target in _samples():
        data = values.view(torch.uint8).numpy().tobytes()
        builds = time_builds(data, str(values.element_size()))
        _, *rates, reading = builds.get("avx2", builds["portable"])
        slowest += rates if has_target else []
        zeros += [rate / reading for rate in rates] if name == _ZEROS else []
        results = {f"Ours, {build}": each for build, each in builds.items() if build != "portable"}
        if name in ("MiniLM, float32", "MiniLM, autocast"):
            results |= {who: _time_peer(peer, data[:_PEER_BYTES]) for who, peer in _peers()}
        rows += [
            {"Gradients": name, "Codec": who, "Times smaller": ratio, "Pack": pack, "Unpack": back}
            for who, (ratio, pack, back, *_) in (results or {"Ours": builds["portable"]}).items()
        ]
    run.table("GB of gradients a second, from memory and on one core", rows)
    run.at_least("GB/s with AVX2 for one rank's float32 or bfloat16, worst case", 3, min(slowest))
    run.at_least("Zeros / reading memory, the slower way", 0.8, min(zeros))
