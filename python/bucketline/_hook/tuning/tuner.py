"""Chooses the plan from the user's own steps, and again when they change.

The tuner's work is written as generators, in which each `yield` waits for the end of a training
step. It starts a message at the end of one step and reads the answer at the end of the next. By
then every rank has sent its part, so the tuner never holds up a step or another DDP module.
"""

import dataclasses
import itertools
import json
import logging
from collections.abc import Generator, Iterator

from bucketline import _planning
from bucketline._hook.control import Control
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.settings import Settings
from bucketline._hook.tuning import drift
from bucketline._hook.tuning.profiler import Profiler
from bucketline._planning import Group, Network, Plan, Profile, Workload

_LOG = logging.getLogger("bucketline")

_MOST_BYTES_A_GROUP = 128  # as JSON


class Tuner:
    """It counts backward passes, since all ranks see the same ones."""

    def __init__(self, profiler: Profiler, control: Control, settings: Settings) -> None:
        self.profiler, self._control, self._settings = profiler, control, settings
        self._drift = drift.Drift()
        self._steps: Iterator[None] = itertools.repeat(None)
        self._staleness, self._may_defer = 0, False  # in the next step
        self.plan = Plan("single", ())  # what the next step runs
        self.profile: Profile | None = None  # the latest that is complete
        self.is_profiling = False
        self.has_settled = True

    def restart(self, layout: Layout, staleness: int) -> None:
        """Starts over with other buckets, during the first step that has them."""
        self._staleness, self.profile = staleness, None
        saved = self._settings.plan
        self._steps = (
            self._reuse(saved, layout) if isinstance(saved, Profile) else self._tune(layout)
        )
        next(self._steps)

    def end_step(self, next_staleness: int, may_defer: bool) -> None:
        self._staleness, self._may_defer = next_staleness, may_defer
        next(self._steps)

    def stop(self) -> None:
        """The generator refers to the tuner, and that cycle would keep the connections open."""
        self._steps = itertools.repeat(None)

    def _tune(self, layout: Layout) -> Iterator[None]:
        while True:
            workload, network = yield from self._measure(layout)
            has_drifted = False
            while not has_drifted:
                yield from self._choose_plan(workload, network)
                has_drifted = yield from self._watch()
            _LOG.info("step times have changed; profiling again")

    def _measure(self, layout: Layout) -> Generator[None, None, tuple[Workload, Network]]:
        """Meanwhile the algorithms take turns, under a plan that needs no timings."""
        profiler, name = self.profiler, self._settings.plan
        if name not in ("wfbp", "single"):
            name = "single" if profiler.may_lack_a_core(self._staleness) else _planning.STOCK_DDP
        untimed = profiler.describe(layout)
        network = Network(self._control.context.world_size, hosts=profiler.hosts)
        plans = itertools.cycle(
            self._make(untimed, network, str(name), algorithm)
            for algorithm in profiler.algorithms_for_gradients(untimed)
        )
        self.is_profiling, self.has_settled = True, False
        for _ in profiler.measure(layout):
            self.plan = next(plans)
            yield
        self.is_profiling = False
        return profiler.workload, profiler.network

    def _choose_plan(self, workload: Workload, network: Network) -> Iterator[None]:
        """Only rank 0 plans, since other machines could round differently."""
        settings, staleness, text = self._settings, self._staleness, ""
        if self._control.context.rank == 0:
            only = settings.only_algorithm(self._control.context.hosts)
            plan = self._make(workload, network, str(settings.plan), only, is_final=True)
            step = _planning.predict(workload, network, plan).step
            text = json.dumps([step, *map(dataclasses.astuple, plan.groups)])
        answer = self._control.broadcast(text, _MOST_BYTES_A_GROUP * (len(workload.buckets) + 1))
        yield
        step, *rows = json.loads(answer())
        groups = tuple(Group(tuple(buckets), *others) for buckets, *others in rows)
        self.plan = Plan(str(settings.plan), groups, settings.compression, staleness)
        self.profile, self.has_settled = Profile(workload, network, self.plan, network.device), True
        self._drift.expect(step)
        _LOG.info("plan %s: %d groups, %d lanes", self.plan.name, len(groups), self.plan.lanes)

    def _watch(self) -> Generator[None, None, bool]:
        """Returns True once the step time has drifted, or False once the plan no longer applies."""
        for step in self.profiler.typical_steps(drift.WINDOW):
            if step and self._drift.observe(step):
                return True
            if self.plan.staleness != self._staleness or (self.plan.defers and not self._may_defer):
                break
            yield
        return False

    def _make(
        self,
        workload: Workload,
        network: Network,
        name: str,
        algorithm: str | None,
        *,
        is_final: bool = False,
    ) -> Plan:
        return _planning.make_plan(
            workload,
            network,
            name,
            lanes=self.profiler.lanes if is_final else 1,
            algorithms=None if algorithm is None else (algorithm,),
            compression=self._settings.compression,
            staleness=self._staleness,
            overlap_forward=is_final and self._may_defer,
            # Which part is gathered first must not decide how an element is rounded.
            splits_groups=not self._settings.is_deterministic,
        )

    def _reuse(self, saved: Profile, layout: Layout) -> Iterator[None]:
        """Takes the saved groups. The options and the device of this run decide the rest."""
        settings, profiler, context = self._settings, self.profiler, self._control.context
        workload, is_same_device = profiler.describe(layout), saved.device == profiler.device_kind
        plan = saved.plan_for(workload.model, workload.buckets)
        algorithm = settings.only_algorithm(context.hosts) or ("" if is_same_device else "auto")
        groups = tuple(
            dataclasses.replace(
                each,
                lane=each.lane % profiler.lanes,
                algorithm=algorithm or each.algorithm,
                deferred=each.deferred if settings.overlap_forward else 0.0,
            )
            for each in plan.groups
        )
        self.plan = Plan(plan.name, groups, settings.compression, settings.staleness)
        now, then = ([b.parameters for b in each.buckets] for each in (workload, saved.workload))
        if is_same_device and saved.network.ranks == context.world_size and now == then:
            self.profile = dataclasses.replace(saved, plan=self.plan)
        # The plan stays whatever the times are, but comparing them is what finds stragglers.
        for _ in profiler.typical_steps(drift.WINDOW):
            yield
