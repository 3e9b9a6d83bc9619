"""Measures a running job for the tuner. All ranks get the same figures."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import torch

from bucketline import _options, _streams
from bucketline._comm.context import Context
from bucketline._comm.packing import packed_bytes
from bucketline._hook.ddp.layout import BucketLayout, Layout
from bucketline._hook.ddp.module import DdpModule
from bucketline._hook.record.comparison import Figures, RankComparison
from bucketline._hook.record.recorder import Recorder, StepRecord
from bucketline._hook.settings import Settings
from bucketline._hook.tuning import compute
from bucketline._hook.tuning.probe import Probe
from bucketline._planning import MOST_RANKS_FOR_DIRECT, Network, Workload

MEASURED_STEPS = 4
# The core's choice of algorithm for a larger all-reduce is the same as for this.
_LARGE_GROUP = 16 << 20


class Profiler:
    workload: Workload  # these two are the results of the last `measure`
    network: Network

    def __init__(
        self,
        module: DdpModule,
        settings: Settings,
        context: Context,
        recorder: Recorder,
        comparison: RankComparison,
        lanes: int,
    ) -> None:
        self._module, self._settings, self._context = module, settings, context
        self._recorder, self._comparison = recorder, comparison
        self._packed: dict[int, int] = {}  # by parameter id, since the last profile
        # Otherwise NCCL or the peer transport carries the gradients.
        self.uses_own_channels = not module.is_on_gpu or context.gpu.is_over_tcp
        self._may_pack = self.uses_own_channels and settings.lossless is not False
        self.device_kind = _streams.kind_of(module.device)
        hosts = len(set(context.hosts))
        # As a Network counts them: only if some have several ranks.
        self.hosts = hosts if _options.has_levels(context.world_size, hosts) else None
        self.lanes = lanes  # the most that a plan may use

    def describe(self, layout: Layout) -> Workload:
        """Without any times."""
        return Workload(self._module.name, tuple(bucket.describe() for bucket in layout))

    def may_lack_a_core(self, staleness: int) -> bool:
        """Sending through shared memory is work for the cores, which compute may already fill.

        That shows only in steps whose gradients all leave at the end.
        """
        can_wait = self._settings.plan != "wfbp" and not staleness and not self._module.is_on_gpu
        return can_wait and self._context.shared_cores is not None

    def algorithms_for_gradients(self, workload: Workload) -> list[str]:
        """On the host, those that move the fewest bytes, so trying them costs next to nothing."""
        context = self._context
        if only := self._settings.only_algorithm(context.hosts):
            return [only]
        if not self.uses_own_channels:
            return ["auto"]
        if self._module.is_on_gpu and self.hosts:
            return ["hierarchical"]  # any other would copy all gradients to every rank's host
        usual = context.auto_algorithm(min(workload.bytes, _LARGE_GROUP))
        # The core assumes a low latency. Where that is wrong, `direct` wins by its two hops.
        # A large job tries `ring` instead, so that overlap has an algorithm that runs in halves.
        other = "direct" if context.world_size <= MOST_RANKS_FOR_DIRECT else "ring"
        return [usual] if usual in (other, "direct", "hierarchical") else [usual, other]

    def note_packed_size(self, bucket: BucketLayout, buffer: torch.Tensor) -> None:
        """Once for each profile. The buffer must still hold this rank's own gradients."""
        if self._may_pack and bucket.key[0] not in self._packed:
            sizes = map(packed_bytes, bucket.slices(buffer))
            self._packed.update(zip(bucket.key, sizes, strict=True))

    def measure(self, layout: Layout) -> Iterator[None]:
        """Each `yield` waits for the end of a step."""
        context, workload = self._context, self.describe(layout)
        probe = Probe(context, self._recorder.clock, self._module.device, self._settings, workload)
        algorithms = self._algorithms_to_probe(workload)
        yield  # for the step in which the buckets or the plan have changed
        yield
        probe.time_algorithms(algorithms)
        yield
        if self._could_gain_from_lanes():
            probe.time_two_lanes(algorithms[0])
        yield
        probe.time_algorithms(algorithms, only_start_ups=not self._module.is_on_gpu)
        yield
        steps = list(self._recorder.steps)[-MEASURED_STEPS:]
        timed = self._recorder.timed(MEASURED_STEPS)
        own = compute.own_figures(self._recorder.clock, timed, layout, self._packed)
        own |= probe.own_figures(steps) | self._own_load(timed)
        answer = self._comparison.start(own, MEASURED_STEPS, timed)
        yield
        figures, self._packed = answer(), {}
        self.workload = compute.timed_workload(
            workload, figures, overlap_forward=self._settings.overlap_forward
        )
        self.network = dataclasses.replace(
            probe.network(figures),
            spare_core=self._has_spare_core(steps, figures),
            hosts=self.hosts,
            packs=self._may_pack and len(set(context.hosts)) > 1,
        )

    def typical_steps(self, window: int) -> Iterator[float | None]:
        """Advance it once a step. After each window it has the slowest rank's median step."""
        recorder, answer = self._recorder, None
        for count in itertools.count(1):
            step, answer = answer()["step"][0] if answer else None, None
            if count % window == 0:
                # A GPU has yet to run the latest steps, and waiting for them would leave it idle.
                ended = [s for s in recorder.timed(window) if recorder.clock.has_reached(s.end)]
                answer = self._comparison.start({"step": recorder.typical(ended)}, window, ended)
            yield step

    def _algorithms_to_probe(self, workload: Workload) -> list[str]:
        """The likeliest comes first."""
        context, settings = self._context, self._settings
        algorithms = self.algorithms_for_gradients(workload)
        if not self._module.is_on_gpu:
            # For the report, which says when a named algorithm costs time.
            usual = context.auto_algorithm(min(workload.bytes, _LARGE_GROUP))
            is_missing = settings.forgoes_other_algorithms and usual not in algorithms
            return [*algorithms, usual] if is_missing else algorithms
        if algorithms != ["auto"]:
            return algorithms
        if context.gpu.path == "nccl":
            return ["nccl"]  # the others would take device memory for their connections
        own = [*["hierarchical"] * bool(self.hosts), "ring", *_options.FLAT_ALGORITHMS]
        return [*dict.fromkeys(own), *["nccl"] * context.gpu.nccl_serves]

    def _could_gain_from_lanes(self) -> bool:
        plan = self._settings.plan
        # One thread serves all lanes in shared memory, and stale gradients would spoil the samples.
        has_link = self._module.is_on_gpu or self._context.shared_cores is None
        is_wanted = plan == "asc-wfbp" or (plan == "auto" and has_link)
        return is_wanted and self.lanes > 1 and not self._recorder.steps[-1].staleness

    def _own_load(self, timed: Sequence[StepRecord]) -> Figures:
        """The share of a core that the training thread uses in backward, in this rank's place."""
        loads = [-math.inf] * self._context.world_size
        seconds = self._recorder.clock.seconds
        passes = [(s.processor, seconds(s.backward_start, s.backward_end)) for s in timed]
        shares = [used / length for used, length in passes if length > 0]
        loads[self._context.rank] = statistics.median(shares or [0.0])
        return {"load": loads}

    def _has_spare_core(self, steps: Sequence[StepRecord], figures: Figures) -> bool:
        cores = self._context.shared_cores
        if cores is None or not self.may_lack_a_core(steps[-1].staleness):
            return True
        return sum(figures["load"]) <= max(cores - 0.5, cores / 2)
