"""Times all-reduces on all ranks together, which agree on every figure."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from bucketline import _streams
from bucketline._hook.control import Control
from bucketline._planning import Curve, Interference, encoded_bytes

_SAMPLE = 0.01  # seconds to spend on a size that takes less
_MOST_REPEATS = 5
SMALLEST = 1 << 10
GROWTH = 4
_FALLEN_BEHIND = 1.3
_SUSPICIOUS = 1.03
_TENSORS_IN_A_GROUP = 8
_WORTH_PACKING = 0.95  # it also takes the memory's bandwidth from the backward pass
_NO_CLEAR_GAIN = 1.8  # two transfers in the time of so many
NO_GAIN_FROM_LANES = Interference(startups=2, transfers=2)


class Stopwatch:
    def __init__(
        self,
        control: Control,
        device: torch.device,
        largest: int,
        gradient_bytes: int,
        tensors: int,
        budget: float,
    ) -> None:
        self._context = control.context
        self._control = control
        self._scratch = torch.ones(largest // 4, dtype=torch.float32, device=device)
        self._gradient_bytes, self._tensors = max(gradient_bytes, 1), tensors
        self._alone: dict[int, float] = {}  # the latest curve, by the bytes before compression
        self._is_on_gpu = _streams.is_gpu(device)
        self._budget = budget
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
        size, expected = SMALLEST, self._warm_up(self._call(SMALLEST, algorithm, compression))
        while True:
            seconds = self._alone[size] = self._time(
                self._call(size, algorithm, compression), expected
            )
            best = min((rival(size) for rival in rivals), default=math.inf)
            # At small sizes a slow start-up can hide the better bandwidth.
            is_behind = seconds > _FALLEN_BEHIND * best and seconds > 8 * self._alone[SMALLEST]
            if is_behind or size >= min(enough, self._scratch.nbytes):
                break
            # The time beyond the start-up grows with the size, or faster once a burst is used up.
            start_up = min(self._alone.values())
            growth = min(GROWTH, self._scratch.nbytes / size)
            if self.elapsed + start_up + seconds * growth > until:
                growth = min(2, growth)
            size, expected = round(size * growth), start_up + (seconds - start_up) * growth
            if self.elapsed + start_up + expected > until:
                break
        if not rivals:
            self._confirm(algorithm, compression)
        return Curve.through(
            (encoded_bytes(size, "float32", compression), seconds)
            for size, seconds in self._alone.items()
        )

    def _confirm(self, algorithm: str, compression: str | None) -> None:
        """A stall would pass for the rate in the last sample, and for a start-up in another."""
        alone = self._alone

        def repeat_if_above(size: int, expected: float) -> None:
            if alone[size] > _SUSPICIOUS * expected and self.elapsed + expected < self._budget:
                again = self._time(self._call(size, algorithm, compression), alone[size])
                alone[size] = min(alone[size], again)

        *smaller, largest = alone
        least_per_byte = min((alone[size] / size for size in smaller[-2:]), default=math.inf)
        repeat_if_above(largest, least_per_byte * largest)
        for size in reversed(smaller[1:]):
            if alone[size] > _SAMPLE:
                repeat_if_above(size, min(alone.values()) + alone[largest] / largest * size)

    def choose_packing(self, until: float) -> None:
        """Has the GPU pack a group's tensors for NCCL, up to the size at which that still gains."""

        def time_group(size: int, packs_below: int) -> float:
            tensors = self._scratch[: _TENSORS_IN_A_GROUP * size // 4].chunk(_TENSORS_IN_A_GROUP)
            call = partial(self._context.run, "all_reduce", tensors, op="avg", algorithm="nccl")
            self._context.reduce_in_place(packs_below)
            return self._time(call, self._warm_up(call))

        size, packs_below = SMALLEST * GROWTH**2, 0
        while _TENSORS_IN_A_GROUP * size <= self._scratch.nbytes and self.elapsed < until:
            if time_group(size, 2 * size) > _WORTH_PACKING * time_group(size, 0):
                break
            size, packs_below = GROWTH * size, 2 * size
        self._context.reduce_in_place(packs_below)

    def two_at_once(self, algorithm: str, compression: str | None, until: float) -> Interference:
        """Compares two all-reduces on two lanes with one, at sizes of the latest curve."""
        affordable = [
            size
            for size, seconds in self._alone.items()
            if 2 * size <= self._scratch.nbytes
            and self.elapsed + 8 * self._alone[SMALLEST] + 3 * seconds < until
        ]
        if not affordable:
            return NO_GAIN_FROM_LANES
        self._warm_up(self._call(SMALLEST, algorithm, compression, lanes=2))
        size, largest = affordable[-1], max(self._alone)
        small = self._alone[SMALLEST]
        # A stall in the lone sample would look like a gain from lanes, so the rate bounds it.
        large = min(self._alone[size], small + (self._alone[largest] - small) * size / largest)
        two_small = self._time(self._call(SMALLEST, algorithm, compression, lanes=2), 2 * small)
        two_large = self._time(self._call(size, algorithm, compression, lanes=2), 2 * large)
        transfers = (two_large - two_small) / (large - small) if large > 2 * small else 2
        transfers = max(transfers, 2) if transfers > _NO_CLEAR_GAIN else transfers
        return Interference(
            startups=min(max(1.0, two_small / small), 4), transfers=min(max(1.0, transfers), 4)
        )

    def submitting(self, algorithm: str) -> float:
        """What starting an all-reduce in the background costs the caller."""
        tensor = self._scratch[: SMALLEST // 4]
        times = []
        for _ in range(5 if self._alone[SMALLEST] < _SAMPLE else 1):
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
        repeats = 16 if self._is_on_gpu else 1  # there one copy is as short as the wait for it
        seconds = min(self._mean_time(lambda: target.copy_(source), repeats) for _ in range(3))
        return self._agree(seconds / source.nbytes)

    def _call(
        self, size: int, algorithm: str, compression: str | None, lanes: int = 1
    ) -> Callable[[], object]:
        # On a GPU each tensor of a group costs time of its own.
        pieces = min(math.ceil(self._tensors * size / self._gradient_bytes), self._tensors)
        parts = self._scratch[: lanes * (size // 4)].view(lanes, -1)
        groups = [part.tensor_split(max(pieces, 1)) for part in parts]
        # A GPU's memory is too dear, and too fast for the rounding errors to matter.
        feeds_back = self.has_error_feedback and compression and not self._is_on_gpu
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
                    as_is=True,  # the planner counts what packing saves
                    async_op=lane < lanes - 1,
                )
                for lane, group in enumerate(groups)
            ]
            for work in works[:-1]:
                work.wait()

        return call

    def _warm_up(self, call: Callable[[], object]) -> float:
        """A first use connects, and waits for ranks that are late. Returns a bound on the next."""
        return self._agree(self._mean_time(call, 1)) / 2

    def _time(self, call: Callable[[], object], expected: float) -> float:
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
        if self._is_on_gpu:
            _streams.current(self._scratch.device).synchronize()

    def _agree(self, seconds: float) -> float:
        figures = [seconds, time.monotonic() - self._start]
        seconds, self.elapsed = self._control.combine(figures, "max")
        return seconds
