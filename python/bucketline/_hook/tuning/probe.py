"""Measures what all-reduces cost, in bounded time.

Every choice follows from times that the ranks have combined, so all make the same calls.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import torch

from bucketline import _options
from bucketline._comm.context import Context
from bucketline._hook.control import Control
from bucketline._hook.overflow import overflows
from bucketline._hook.settings import Settings
from bucketline._planning import Curve, Interference, Network, encoded_bytes

_BUDGET = 2.0  # seconds; a measurement starts only if it should end in time
_SAMPLE = 0.01  # seconds to spend on a size that takes less
_MOST_REPEATS = 5
_SMALLEST = 1 << 10
_GROWTH = 4
# Large enough to show the bandwidth even for a tiny model, and small enough to cost little memory.
_LARGEST_AT_LEAST = 1 << 20
_LARGEST_AT_MOST = {"cpu": 16 << 20, "cuda": 64 << 20}
_FALLEN_BEHIND = 1.3
_SUSPICIOUS = 1.03
_NO_GAIN_FROM_LANES = Interference(startups=2, transfers=2)
# The codecs that the report may suggest, and whether they then have error feedback.
_SUGGESTED = {"fp16": False, "int8": True}
_CODEC_BUDGET = 0.25  # seconds for each, beyond the budget
# An estimate does for a link that hides encoding, and for gradients that cost only a start-up.
_SLOW_PER_BYTE = 30e-9
_FEW_BYTES = 1 << 18


def _largest_size(gradient_bytes: int, device: torch.device) -> int:
    return min(max(gradient_bytes, _LARGEST_AT_LEAST), _LARGEST_AT_MOST[device.type]) // 8 * 8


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
        context.run("all_reduce", scratch[:_SMALLEST], op="sum")  # as overflow flags are
    if algorithm == "auto" and _options.has_levels(context.world_size, len(set(context.hosts))):
        context.run("all_reduce", scratch, algorithm=_options.HIERARCHICAL)  # as the probe will

    def run_each_size(name: str) -> None:
        count = len(scratch)
        while count:
            options = {"algorithm": name, "compression": settings.compression}
            context.run("all_reduce", scratch[:count], op="avg", **options)
            count //= _GROWTH**2

    run_each_size(algorithm)
    if algorithm == "auto" and context.gpu.path != "nccl" and context.gpu.nccl_serves:
        run_each_size("nccl")  # which the probe races against the peer transport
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
) -> Network:
    """The gradients lie in this many `tensors`, and what is timed is cut as finely.

    Two lanes are timed if all gradients, in a few dozen groups, take `second_lane_from` seconds.
    On the host, codecs that are not in use are timed if they take `codecs_from`.
    """
    context = control.context
    if context.world_size == 1:
        return Network(1)
    largest = _largest_size(gradient_bytes, device)
    stopwatch = _Stopwatch(control, device, largest, gradient_bytes, tensors)
    hosts = len(set(context.hosts))
    has_levels = _options.has_levels(context.world_size, hosts)
    algorithms = (
        [only_algorithm]
        if only_algorithm
        else _candidates(context, device.type, largest, has_levels)
    )

    # What training will use comes first and gets the most time, as its curve has to go furthest.
    stopwatch.has_error_feedback = error_feedback
    first = stopwatch.curve(algorithms[0], compression, until=0.45 * _BUDGET)
    curves = {} if compression else {algorithms[0]: first}
    interference = _NO_GAIN_FROM_LANES
    sending = first(encoded_bytes(gradient_bytes, "float32", compression)) + 32 * first.seconds[0]
    if sending >= second_lane_from:
        interference = stopwatch.two_at_once(algorithms[0], compression, until=0.7 * _BUDGET)
    submit = stopwatch.submitting(algorithms[0])
    others = [name for name in algorithms if name not in curves]
    for left, name in zip(range(len(others), 0, -1), others, strict=True):
        share = (_BUDGET - stopwatch.elapsed) / left
        if curves and share * left < 3 * first.seconds[0]:
            break
        until = stopwatch.elapsed + share
        curves[name] = stopwatch.curve(name, None, until, [*curves.values()], gradient_bytes)
    codec_curves = {compression: first} if compression else {}
    is_on_host = device.type == "cpu"
    is_cost_open = gradient_bytes > _FEW_BYTES and first.per_byte < _SLOW_PER_BYTE
    compressing = _options.HIERARCHICAL if has_levels else _options.COMPRESSING_ALGORITHM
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
        device=device.type,
        copy_per_byte=stopwatch.copying() if is_on_host else 0.0,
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
        return ["nccl", *hierarchical]
    first, *others = dict.fromkeys([*hierarchical, "ring", *_options.FLAT_ALGORITHMS])
    # NCCL comes second, so that it is timed even if the budget runs out.
    return [first, *(["nccl"] if context.gpu.nccl_serves else []), *others]


class _Stopwatch:
    def __init__(
        self,
        control: Control,
        device: torch.device,
        largest: int,
        gradient_bytes: int,
        tensors: int,
    ) -> None:
        self._context = control.context
        self._control = control
        self._scratch = torch.ones(largest // 4, dtype=torch.float32, device=device)
        self._gradient_bytes, self._tensors = max(gradient_bytes, 1), tensors
        self._alone: dict[int, float] = {}  # the latest curve, by the bytes before compression
        self._start = time.monotonic()
        self.elapsed = 0.0
        self.has_error_feedback = False

    def curve(
        self,
        algorithm: str,
        compression: str | None,
        until: float,
        rivals: Sequence[Curve] = (),
        enough: float = math.inf,
    ) -> Curve:
        """Times sizes up to `enough` bytes, unless time runs out or a rival is clearly faster."""
        self._alone = {}
        size, expected = _SMALLEST, self._warm_up(self._call(_SMALLEST, algorithm, compression))
        while True:
            seconds = self._alone[size] = self._time(
                self._call(size, algorithm, compression), expected
            )
            best = min((rival(size) for rival in rivals), default=math.inf)
            # At small sizes a slow start-up can hide the better bandwidth.
            is_behind = seconds > _FALLEN_BEHIND * best and seconds > 8 * self._alone[_SMALLEST]
            if is_behind or size >= min(enough, self._scratch.nbytes):
                break
            # The time beyond the start-up grows with the size, or faster once a burst is used up.
            start_up = min(self._alone.values())
            growth = min(_GROWTH, self._scratch.nbytes / size)
            if self.elapsed + start_up + seconds * growth > until:
                growth = min(2, growth)
            size, expected = round(size * growth), start_up + (seconds - start_up) * growth
            if self.elapsed + start_up + expected > until:
                break
        if not rivals:
            self._confirm_largest(algorithm, compression)
        return Curve.through(
            (encoded_bytes(size, "float32", compression), seconds)
            for size, seconds in self._alone.items()
        )

    def _confirm_largest(self, algorithm: str, compression: str | None) -> None:
        """All larger sizes are priced from it, so a stall in one sample must not set the rate."""
        *smaller, (size, seconds) = self._alone.items()
        least_per_byte = min((each / nbytes for nbytes, each in smaller[-2:]), default=math.inf)
        if seconds > _SUSPICIOUS * least_per_byte * size and self.elapsed + seconds < _BUDGET:
            again = self._time(self._call(size, algorithm, compression), seconds)
            self._alone[size] = min(seconds, again)

    def two_at_once(self, algorithm: str, compression: str | None, until: float) -> Interference:
        """Compares two all-reduces on two lanes with one, at sizes of the latest curve."""
        affordable = [
            size
            for size, seconds in self._alone.items()
            if 2 * size <= self._scratch.nbytes
            and self.elapsed + 8 * self._alone[_SMALLEST] + 3 * seconds < until
        ]
        if not affordable:
            return _NO_GAIN_FROM_LANES
        self._warm_up(self._call(_SMALLEST, algorithm, compression, lanes=2))
        small, large = self._alone[_SMALLEST], self._alone[affordable[-1]]
        two_small = self._time(self._call(_SMALLEST, algorithm, compression, lanes=2), 2 * small)
        two_large = self._time(
            self._call(affordable[-1], algorithm, compression, lanes=2), 2 * large
        )
        transfers = (two_large - two_small) / (large - small) if large > 2 * small else 2
        return Interference(
            startups=min(max(1.0, two_small / small), 4), transfers=min(max(1.0, transfers), 4)
        )

    def submitting(self, algorithm: str) -> float:
        """What starting an all-reduce in the background costs the caller."""
        tensor = self._scratch[: _SMALLEST // 4]
        times = []
        for _ in range(5 if self._alone[_SMALLEST] < _SAMPLE else 1):
            start = time.monotonic()
            work = self._context.run(
                "all_reduce", tensor, op="avg", algorithm=algorithm, async_op=True
            )
            times.append(time.monotonic() - start)
            work.wait()
        return self._agree(min(times))

    def copying(self) -> float:
        """For a byte."""
        source, target = self._scratch.view(2, -1)
        seconds = min(self._mean_time(lambda: target.copy_(source), 1) for _ in range(3))
        return self._agree(seconds / source.nbytes)

    def _call(
        self, size: int, algorithm: str, compression: str | None, lanes: int = 1
    ) -> Callable[[], None]:
        # A GPU has to pack a group of several tensors, and must be timed doing so.
        pieces = min(math.ceil(self._tensors * size / self._gradient_bytes), self._tensors)
        parts = self._scratch[: lanes * (size // 4)].view(lanes, -1)
        groups = [part.tensor_split(max(pieces, 1)) for part in parts]
        # A GPU's memory is too dear, and too fast for the rounding errors to matter.
        feeds_back = self.has_error_feedback and compression and parts.is_cpu
        errors = [list(map(torch.zeros_like, each)) if feeds_back else None for each in groups]

        def call() -> None:
            # The last call blocks and so drives all lanes, as at the end of a backward pass.
            works = [
                self._context.run(
                    "all_reduce",
                    group,
                    residuals=errors[lane],
                    op="avg",
                    algorithm=algorithm,
                    compression=compression,
                    lane=lane,
                    async_op=lane < lanes - 1,
                )
                for lane, group in enumerate(groups)
            ]
            for work in works[:-1]:
                work.wait()
            if feeds_back:
                overflows([parts])  # as the hook does, before it keeps the errors

        return call

    def _warm_up(self, call: Callable[[], None]) -> float:
        """A first use connects, and waits for ranks that are late. Returns a bound on the next."""
        return self._agree(self._mean_time(call, 1)) / 2

    def _time(self, call: Callable[[], None], expected: float) -> float:
        # Calls follow each other closely, or a rate limit's burst would make each look free.
        rounds = 3 if expected < 3 * _SAMPLE else 1
        repeats = min(max(1, int(_SAMPLE / 3 / max(expected, 1e-9))), _MOST_REPEATS)
        return self._agree(
            sorted(self._mean_time(call, repeats) for _ in range(rounds))[rounds // 2]
        )

    def _mean_time(self, call: Callable[[], object], repeats: int) -> float:
        self._wait_for_device()
        start = time.monotonic()
        for _ in range(repeats):
            call()
        self._wait_for_device()
        return (time.monotonic() - start) / repeats

    def _wait_for_device(self) -> None:
        if self._scratch.is_cuda:
            torch.cuda.current_stream(self._scratch.device).synchronize()

    def _agree(self, seconds: float) -> float:
        figures = [seconds, time.monotonic() - self._start]
        seconds, self.elapsed = self._control.combine(figures, "max")
        return seconds
