"""Measures what all-reduces cost, in bounded time.

Every choice follows from times that the ranks have combined, so all make the same calls.
"""

import dataclasses
import math

import torch

from bucketline import _core, _options, _streams
from bucketline._comm.context import Context
from bucketline._hook.control import Control
from bucketline._hook.settings import Settings
from bucketline._hook.tuning.stopwatch import GROWTH, NO_GAIN_FROM_LANES, SMALLEST, Stopwatch
from bucketline._planning import Network, encoded_bytes

_BUDGET = 2.0  # seconds; a measurement starts only if it should end in time
# Large enough to show the bandwidth even for a tiny model, and small enough to cost little memory.
_LARGEST_AT_LEAST = 1 << 20
_LARGEST_AT_MOST = {"cpu": 16 << 20, "cuda": 64 << 20}
# The codecs that the report may suggest, and whether they then have error feedback.
_SUGGESTED = {"fp16": False, "int8": True}
_CODEC_BUDGET = 0.25  # seconds for each, beyond the budget
# An estimate does for a link that hides encoding, and for gradients that cost only a start-up.
_SLOW_PER_BYTE = 30e-9
_FEW_BYTES = 1 << 18


def _largest_size(gradient_bytes: int, device: torch.device) -> int:
    return (
        min(max(gradient_bytes, _LARGEST_AT_LEAST), _LARGEST_AT_MOST[_streams.kind_of(device)])
        // 8
        * 8
    )


def warm_up(
    context: Context, device: torch.device, gradient_bytes: int, settings: Settings
) -> None:
    """NCCL chooses its algorithm by size, and allocates the buffers of each at its first use."""
    scratch = torch.zeros(
        _largest_size(gradient_bytes, device) // 4, dtype=torch.float32, device=device
    )
    # Asked of a copy, since torch's switch for determinism counts as of the first backward pass.
    algorithm = dataclasses.replace(settings).only_algorithm(context.hosts) or "auto"
    if settings.compression is not None:
        context.run("all_reduce", scratch[:SMALLEST], op="sum")  # as overflow flags are

    def run_each_size(name: str) -> None:
        count, codec = len(scratch), settings.compression
        while count:
            context.run("all_reduce", scratch[:count], op="avg", algorithm=name, compression=codec)
            count //= GROWTH**2

    run_each_size(algorithm)
    context.reduce_in_place(fuses_below=0)  # DDP cuts the same buckets on all ranks
    if algorithm == "auto" and context.gpu.path != "nccl":
        # The probe races these two against the other algorithms of the peer transport.
        if _options.has_levels(context.world_size, len(set(context.hosts))):
            context.run("all_reduce", scratch, algorithm=_options.HIERARCHICAL)
        if context.gpu.nccl_serves:
            run_each_size("nccl")
    context.await_gpu()


def probe(
    control: Control,
    device: torch.device,
    *,
    gradient_bytes: int,
    tensors: int,
    only_algorithm: str | None,
    compression: str | None,
    second_lane_from: float,
    error_feedback: bool = False,
    codecs_from: float = math.inf,
    tries_another: bool = False,
) -> Network:
    """The gradients lie in this many `tensors`, and what is timed is cut as finely.

    Two lanes are timed if all gradients, in a few dozen groups, take `second_lane_from` seconds.
    On the host, codecs that are not in use are timed if they take `codecs_from`, and with
    `tries_another` so is the algorithm that `auto` favours, though `only_algorithm` rules it out.
    """
    context = control.context
    if context.world_size == 1:
        return Network(1)
    largest = _largest_size(gradient_bytes, device)
    stopwatch = Stopwatch(control, device, largest, gradient_bytes, tensors, _BUDGET)
    hosts = len(set(context.hosts))
    has_levels = _options.has_levels(context.world_size, hosts)
    algorithms = (
        [only_algorithm]
        if only_algorithm
        else _candidates(context, _streams.kind_of(device), largest, has_levels)
    )

    if "nccl" in algorithms:
        stopwatch.choose_packing(until=0.15 * _BUDGET)
    # What training will use comes first and gets the most time, as its curve has to go furthest.
    stopwatch.has_error_feedback = error_feedback
    first = stopwatch.curve(algorithms[0], compression, until=0.45 * _BUDGET)
    curves = {} if compression else {algorithms[0]: first}
    interference = NO_GAIN_FROM_LANES
    sending = first(encoded_bytes(gradient_bytes, "float32", compression)) + 32 * first.seconds[0]
    if sending >= second_lane_from:
        interference = stopwatch.two_at_once(algorithms[0], compression, until=0.7 * _BUDGET)
    submit = stopwatch.submitting(algorithms[0])
    is_on_host = _streams.kind_of(device) == "cpu"
    another = [context.favourite_algorithm(largest)] if tries_another and is_on_host else []
    others = [name for name in (*algorithms, *another) if name not in curves]
    for left, name in zip(range(len(others), 0, -1), others, strict=True):
        share = (_BUDGET - stopwatch.elapsed) / left
        if curves and share * left < 3 * first.seconds[0]:
            break
        until = stopwatch.elapsed + share
        curves[name] = stopwatch.curve(name, None, until, [*curves.values()], gradient_bytes)
    codec_curves = {compression: first} if compression else {}
    is_cost_open = gradient_bytes > _FEW_BYTES and first.per_byte < _SLOW_PER_BYTE
    compressing = _core.compressing_algorithm("auto", context.world_size, hosts)
    if is_on_host and is_cost_open and sending >= codecs_from and compressing in algorithms:
        for codec in [each for each in _SUGGESTED if each != compression]:
            stopwatch.has_error_feedback = _SUGGESTED[codec]
            until = stopwatch.elapsed + _CODEC_BUDGET
            codec_curves[codec] = stopwatch.curve(compressing, codec, until, enough=gradient_bytes)
    return Network(
        context.world_size,
        curves,
        codec_curves,
        interference,
        submit,
        hosts=hosts if has_levels else None,
        device=_streams.kind_of(device),
        copy_per_byte=stopwatch.copying(),
    )


def _candidates(context: Context, device: str, size: int, has_levels: bool) -> list[str]:
    """The algorithms to time, the likeliest first."""
    hierarchical = [_options.HIERARCHICAL] if has_levels else []
    if device == "cpu":
        favourite = context.favourite_algorithm(size)
        return sorted(
            [*hierarchical, *_options.FLAT_ALGORITHMS], key=lambda name: name != favourite
        )
    if context.gpu.path == "nccl":
        # The others would cost device memory for their connections, and NCCL's own is the faster.
        return ["nccl"]
    first, *others = dict.fromkeys([*hierarchical, "ring", *_options.FLAT_ALGORITHMS])
    # NCCL comes second, so that it is timed even if the budget runs out.
    return [first, *(["nccl"] if context.gpu.nccl_serves else []), *others]
