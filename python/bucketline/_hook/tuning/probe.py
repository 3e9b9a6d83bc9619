"""The network of a profile: what all-reduces cost.

On the host, the gradients' own all-reduces tell the rate. Probes tell what they cannot: the
start-up, two lanes at once, and exact sums beside compression. A GPU's all-reduces are not timed,
so there probes tell everything. They start at the end of a step and run while the link is idle,
beside the optimizer and the next forward pass.
"""

import collections
import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from bucketline import _planning, _streams
from bucketline._comm.context import Context
from bucketline._hook.record.clock import Clock
from bucketline._hook.record.comparison import Figures
from bucketline._hook.record.recorder import StepRecord
from bucketline._hook.settings import Settings
from bucketline._planning import Curve, Interference, Network, Workload

SMALLEST = 1 << 10
# The largest probe is a share of the gradients, so that it costs a share of a step, within limits.
_ON_HOST = (1 / 16, 1 << 14, 4 << 20)
_ON_GPU = (1 / 8, 1 << 20, 32 << 20)
_GROWTH_ON_GPU = 8
_NO_CLEAR_GAIN = 1.8  # two transfers at once, in the time of so many

_Seconds = Callable[[], float]  # waits for what it times


class _Case(NamedTuple):
    algorithm: str
    compression: str | None
    bytes: int
    lanes: int = 1


class Probe:
    """All ranks make the same calls, since none depends on a time."""

    def __init__(
        self,
        context: Context,
        clock: Clock,
        device: torch.device,
        settings: Settings,
        workload: Workload,
    ) -> None:
        self._context, self._clock, self._device = context, clock, device
        self._settings, self._workload = settings, workload
        self._is_on_gpu = _streams.is_gpu(device)
        share, least, most = _ON_GPU if self._is_on_gpu else _ON_HOST
        self._largest = min(max(int(workload.bytes * share), least), most) // 4 * 4
        # The calls of each case in each round. Noise only adds time, so the fastest round counts.
        self._rounds: dict[_Case, list[list[_Seconds]]] = collections.defaultdict(list)
        self._copies: list[_Seconds] = []
        self._plans: dict[str, _planning.Plan] = {}  # that the gradients had, by algorithm

    def time_algorithms(self, algorithms: Sequence[str], *, only_start_ups: bool = False) -> None:
        sizes = [] if only_start_ups else [self._largest]
        while self._is_on_gpu and sizes[0] > _GROWTH_ON_GPU * SMALLEST:
            sizes.insert(0, sizes[0] // _GROWTH_ON_GPU // 4 * 4)
        self._time_copy()
        for algorithm in algorithms:
            self._start_round(algorithm, None, sizes, lanes=1)
        if self._is_on_gpu and self._settings.compression:
            self._start_round(algorithms[0], self._settings.compression, sizes, lanes=1)

    def time_two_lanes(self, algorithm: str) -> None:
        self._start_round(algorithm, None, [self._largest], lanes=2)

    def own_figures(self, steps: Sequence[StepRecord]) -> Figures:
        """Those named "-..." are negated, since their least over the ranks counts."""
        self._plans = {
            step.plan.groups[0].algorithm: step.plan
            for step in (steps if self._rounds and not self._is_on_gpu else ())
            if step.plan is not None and step.plan.groups
        }
        by_plan = [[step for step in steps if step.plan is plan] for plan in self._plans.values()]
        return {
            "probes": [
                min(statistics.mean(seconds() for seconds in calls) for calls in rounds)
                for rounds in self._rounds.values()
            ],
            # The other ranks' times include waiting for the rank that came last.
            "-sending": [-statistics.median(map(_time_in_calls, each)) for each in by_plan],
            # Probes are never packed, so the step without one has the least share.
            "packed share": [min(map(_packed_share, each)) for each in by_plan],
            "submit": [min(step.submitting / max(step.collectives, 1) for step in steps)],
            "copy": [min(seconds() for seconds in self._copies)],
        }

    def network(self, largest: Figures) -> Network:
        codec, seconds = (
            self._settings.compression,
            dict(zip(self._rounds, largest["probes"], strict=True)),
        )
        points: dict[tuple[str, str | None], list[tuple[int, float]]] = collections.defaultdict(
            list
        )
        for (algorithm, compression, size, lanes), time in seconds.items():
            if lanes == 1:
                sent = _planning.encoded_bytes(size, "float32", compression)
                points[algorithm, compression].append((sent, time))
        real = zip(self._plans.items(), largest["-sending"], largest["packed share"], strict=True)
        for (algorithm, plan), negated, share in real:
            if math.isfinite(negated):
                size = round(
                    _planning.bytes_sent(plan, self._workload.buckets) * share / len(plan.groups)
                )
                start_up, *others = (
                    next(iter(points.values())) if codec else points[algorithm, None]
                )
                # A probe is short enough to fit in a rate limiter's burst, so it counts only
                # beyond what the gradients tell.
                beyond = [each for each in others if each[0] > size and not codec]
                points[algorithm, codec] = [start_up, (size, -negated / len(plan.groups)), *beyond]
        curves = {key: Curve.through(each) for key, each in points.items()}
        return Network(
            self._context.world_size,
            {name: curve for (name, compression), curve in curves.items() if not compression},
            {compression: curve for (_, compression), curve in curves.items() if compression},
            self._two_at_once(seconds),
            largest["submit"][0],
            device=_streams.kind_of(self._device),
            copy_per_byte=largest["copy"][0],
        )

    def _two_at_once(self, seconds: dict[_Case, float]) -> Interference:
        pairs = [case for case in seconds if case.lanes == 2]
        if not pairs:
            return Interference(startups=2, transfers=2)
        two_small, two_large = (seconds[case] for case in pairs)
        small, large = (seconds[case._replace(lanes=1)] for case in pairs)
        transfers = (two_large - two_small) / (large - small) if large > 2 * small else 2
        return Interference(
            startups=min(max(1.0, two_small / max(small, 1e-9)), 2),
            transfers=max(1.0, transfers) if transfers < _NO_CLEAR_GAIN else 2,
        )

    def _start_round(
        self, algorithm: str, compression: str | None, sizes: Sequence[int], lanes: int
    ) -> None:
        if self._context.world_size == 1:
            return
        # On streams of their own, so that compute never waits for another rank's probes.
        streams = [_new_stream(self._device) for _ in range(lanes)]
        calls: dict[int, list[_Seconds]] = collections.defaultdict(list)
        # The first call only waits for the last rank. The ranks leave a small call at different
        # times, which evens out over two.
        for number, size in enumerate([SMALLEST, SMALLEST, SMALLEST, *sizes]):
            for lane, stream in enumerate(streams):
                with contextlib.nullcontext() if stream is None else _streams.using(stream):
                    seconds = self._start_call(algorithm, compression, size, lane)
                calls[size] += [seconds] if number else []
        for size, each in calls.items():
            self._rounds[_Case(algorithm, compression, size, lanes)].append(each)

    def _start_call(self, algorithm: str, codec: str | None, size: int, lane: int) -> _Seconds:
        # Each tensor of a group costs time of its own, so a probe is cut as finely as the buckets.
        pieces = math.ceil(
            len(self._workload.buckets) * min(1, size / max(self._workload.bytes, 1))
        )
        tensors = torch.ones(size // 4, dtype=torch.float32, device=self._device).chunk(pieces)
        clock, start = self._clock, self._clock.now()
        work = self._context.run(
            "all_reduce",
            tensors,
            op="avg",
            algorithm=algorithm,
            compression=codec,
            lane=lane,
            as_is=True,  # the planner counts what packing saves
            async_op=not self._is_on_gpu,
        )
        end = clock.now()

        def seconds_on_host() -> float:
            work.wait()
            started, ended = self._context.times_of(work) or (0.0, 0.0)
            return ended - started

        return (lambda: clock.seconds(start, end)) if self._is_on_gpu else seconds_on_host

    def _time_copy(self) -> None:
        """Staleness copies the gradients, and a GPU's codecs are priced in copies."""
        source, target = torch.ones(2, self._largest, dtype=torch.uint8, device=self._device)
        repeats = 16 if self._is_on_gpu else 1  # there one copy is as short as its launch
        clock, start = self._clock, self._clock.now()
        for _ in range(repeats):
            target.copy_(source)
        end, size = clock.now(), repeats * self._largest
        self._copies.append(lambda: clock.seconds(start, end) / size)


def _new_stream(device: torch.device) -> _streams.Stream | None:
    return type(_streams.current(device))(device) if _streams.is_gpu(device) else None


def _time_in_calls(step: StepRecord) -> float:
    """It is infinite while stale gradients are still on their way."""
    times = [each.times for each in step.calls if each.times]
    return sum(end - start for start, end in times) if len(times) == step.collectives else math.inf


def _packed_share(step: StepRecord) -> float:
    return min(1.0, step.wire_bytes / step.unpacked_bytes) if step.unpacked_bytes else 1.0
