"""Which change of options would shorten a step, and to what."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from bucketline._options import COMPRESSING_ALGORITHMS
from bucketline._planning.model.hosts import EQUAL_HOSTS, Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.planners import PLAN_NAMES, make_plan
from bucketline._planning.planners.rebucketing import FINER_CAPS_MB, rebucketed
from bucketline._planning.simulator.simulation import Simulation

# A smaller gain than this is within the model's error.
WORTH_IT = 1.05
_AS_GOOD = 1.01


class Options(NamedTuple):
    """Those of the hook that advice may change."""

    overlap_forward: bool = False
    compression: str | None = None
    staleness: int = 0

    @staticmethod
    def of(plan: Plan) -> "Options":
        return Options(plan.defers, plan.compression, plan.staleness)

    @property
    def is_exact(self) -> bool:
        return self.compression is None and not self.staleness

    def is_milder_than(self, other: "Options") -> bool:
        """Whether it has no other compression, and no more overlap, staleness counting as most."""
        overlaps = [(each.staleness, each.overlap_forward) for each in (self, other)]
        return self.compression in (None, other.compression) and overlaps[0] <= overlaps[1]

    def written_after(self, other: "Options") -> str:
        """The keyword arguments that differ from `other`, as Python."""
        fields = zip(self._fields, self, other, strict=True)
        changes = (f"{name}={value!r}" for name, value, before in fields if value != before)
        return ", ".join(changes).replace("'", '"')


DEFAULTS = Options()


class Removal(NamedTuple):
    options: Options  # those that are left
    step: float


class FinerBuckets(NamedTuple):
    bucket_cap_mb: float
    step: float


@dataclasses.dataclass(frozen=True)
class Advisor:
    """Plans again with one thing changed. `algorithms` and `splits_groups` are as in `make_plan`.

    Without `may_defer` it never turns `overlap_forward` on.
    """

    workload: Workload
    network: Network
    plan: Plan
    hosts: Hosts = EQUAL_HOSTS
    may_defer: bool = True
    algorithms: Sequence[str] | None = None
    splits_groups: bool = True

    def additions(self) -> dict[Options, float]:
        """The step with further options, the exact ones first.

        Each option in a set gains, and staleness also gains over `overlap_forward`.
        """
        now = Options.of(self.plan)
        steps = {now: self._step(now)}
        for options in self._further(now):
            milder = (each for each in steps if each == now or each.is_milder_than(options))
            allowed = min(map(steps.__getitem__, milder)) / WORTH_IT
            if self.workload.compute <= allowed and (step := self._step(options)) <= allowed:
                steps[options] = step
        del steps[now]
        return steps

    def removal(self) -> Removal | None:
        """Turns off what changes the gradients and gains nothing by it, staleness above all."""
        now = Options.of(self.plan)
        if now.is_exact:
            return None
        timings = [now._replace(staleness=0)]
        if now.staleness:
            timings += [Options(overlap_forward=True)] * self.may_defer + [now]
        # Without curves, sending exact gradients would look free.
        codecs = (None, now.compression) if self.network.curves else (now.compression,)
        fewer = [each._replace(compression=codec) for each in timings for codec in codecs]
        allowed = self._step(now) * _AS_GOOD
        for options in dict.fromkeys(sorted(fewer, key=lambda each: not each.is_exact)):
            if options != now and (step := self._step(options)) <= allowed:
                return Removal(options, step)
        return None

    def finer_buckets(self) -> FinerBuckets | None:
        """The largest cap that gains what smaller buckets can, or None if they gain too little."""
        now, buckets = Options.of(self.plan), self.workload.buckets
        to_beat = self._step(now) / WORTH_IT
        steps = {}
        for cap in FINER_CAPS_MB:
            if self.workload.compute <= to_beat and any(each.is_split_by(cap) for each in buckets):
                finer = rebucketed(self.workload, int(cap * 2**20))
                steps[cap] = dataclasses.replace(self, workload=finer)._step(now)
        allowed = min(to_beat, min(steps.values(), default=0.0) * _AS_GOOD)
        return next((FinerBuckets(*each) for each in steps.items() if each[1] <= allowed), None)

    def step_under_auto(self) -> float | None:
        """If that plan gains enough over the one that was asked for."""
        if self.plan.name == "auto":
            return None
        auto = dataclasses.replace(self.plan, name="auto")
        return self._step_if_better(dataclasses.replace(self, plan=auto))

    def step_with_any_algorithm(self) -> float | None:
        """If that gains enough over `algorithms`."""
        if self.algorithms is None:
            return None
        return self._step_if_better(dataclasses.replace(self, algorithms=None))

    def _step_if_better(self, changed: "Advisor") -> float | None:
        now = Options.of(self.plan)
        step = changed._step(now)
        return step if step * WORTH_IT <= self._step(now) else None

    def _further(self, now: Options) -> list[Options]:
        codecs: list[str | None] = [now.compression]
        compressing = set(COMPRESSING_ALGORITHMS)
        if self.algorithms is None or compressing.intersection(self.algorithms):
            codecs += {None: ["fp16", "int8"], "int8": []}.get(now.compression, ["int8"])
        timings = [now]
        if not now.staleness:
            if self.may_defer and not now.overlap_forward:
                timings.append(now._replace(overlap_forward=True))
            timings.append(Options(staleness=1))
        further = [each._replace(compression=codec) for each in timings for codec in codecs][1:]
        return sorted(further, key=lambda each: not each.is_exact)

    def _step(self, options: Options) -> float:
        workload = self.workload.with_first_uses() if options.overlap_forward else self.workload
        plan = make_plan(
            # A group leaves when the slowest rank has it, so that is the rank to plan for.
            workload.slowed(self.hosts.slowest(self.network.ranks)),
            self.network,
            self.plan.name if self.plan.name in PLAN_NAMES else "auto",
            lanes=self.plan.lanes,
            algorithms=self.algorithms,
            splits_groups=self.splits_groups,
            **options._asdict(),
        )
        return Simulation(workload, self.network, plan, self.hosts).step
