"""Chooses the plan from the user's own steps, and again when they change."""

import dataclasses
import enum
import json
import logging
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from bucketline import _planning
from bucketline._hook.settings import Settings
from bucketline._hook.tuning import drift
from bucketline._planning import Network, Plan, Profile, Workload

_LOG = logging.getLogger("bucketline")

# Two rounds of this many, after the buckets are final in step 2 at the latest, end with step 10.
_MEASURED_STEPS = 4
# A new plan for the same buckets has to promise this much, or noise would choose between equals.
_WORTH_CHANGING = 0.98
_TIMING_FREE = ("wfbp", "single")  # their groups are known from the first step


class Gauge(Protocol):
    """Where the tuner's figures come from. Every rank asks alike, and gets the same answer."""

    @property
    def ranks(self) -> int: ...

    @property
    def hosts(self) -> Sequence[int]:
        """For each rank, the lowest rank on its host."""

    def time_workload(self, workload: Workload, steps: int) -> Workload | None:
        """With the times of the last `steps`, or None if no rank has timed one."""

    def time_network(self, workload: Workload, second_lane_from: float) -> Network: ...

    def has_spare_core(self) -> bool:
        """Whether the steps that were last timed left a core for sending."""

    def slowdowns(self, steps: int, sending: float) -> tuple[float, float]:
        """Of compute and of all-reduces in the last `steps`, against those that were last timed."""

    def ask_for_typical_step(self, steps: int) -> Callable[[], Sequence[float]]:
        """The result gives the time of a step and of its wait, or zeros. Only that may block."""

    def from_rank_0(self, make: Callable[[], str]) -> str: ...


class _Phase(enum.Enum):
    PROFILING = enum.auto()  # timing compute, with sending held to the end where that is allowed
    TRYING = enum.auto()  # timing a first plan, to see what overlap costs
    WATCHING = enum.auto()
    FIXED = enum.auto()


class Tuner:
    """Counts backward passes, as all ranks see the same ones. Rank 0 plans and tells the others."""

    def __init__(self, gauge: Gauge, settings: Settings, device: str, lanes: int) -> None:
        self._gauge = gauge
        self._settings = settings
        self._device = device
        self._drift = drift.Drift()
        self._typical_step: Callable[[], Sequence[float]] | None = None
        self._network = Network(gauge.ranks)
        self._has_timed_network = False
        self._staleness = 0  # of the next step
        self._may_defer = False
        self._phase = _Phase.FIXED
        self._steps_left = drift.WINDOW
        self.lanes = lanes  # the most that a plan may use
        self.plan = Plan("single", ())  # what the next step runs
        self.profile: Profile | None = None  # the latest that is complete

    @property
    def is_profiling(self) -> bool:
        return self._phase is _Phase.PROFILING

    @property
    def has_settled(self) -> bool:
        return self._phase in (_Phase.WATCHING, _Phase.FIXED)

    def adopt(self, workload: Workload, staleness: int) -> None:
        """Starts over with other buckets, during the first step that has them."""
        self._workload, self._staleness, self.profile = workload, staleness, None
        if isinstance(self._settings.plan, Profile):
            self._reuse(self._settings.plan)
        else:
            self._begin_profiling()
            self._steps_left += 1

    def count_step(self, next_staleness: int, may_defer: bool = False) -> bool:
        """Whether `revise` is due before the next step."""
        self._staleness, self._may_defer = next_staleness, may_defer
        self._steps_left -= 1
        if self._phase is _Phase.FIXED:
            # The plan stays whatever the answer, but asking is what finds stragglers.
            self._typical_times()
            return False
        if self._phase is not _Phase.WATCHING:
            return self._steps_left == 0
        return self._is_outdated(self.plan) or self._has_drifted()

    def revise(self) -> None:
        """Moves on to the next phase. No gradients may be in flight."""
        if self._phase is _Phase.PROFILING:
            self._end_profiling()
        elif self._phase is _Phase.TRYING:
            self._end_trial()
        elif self._is_outdated(self.plan):
            self._settle()
        else:
            _LOG.info("step times have changed; profiling again")
            self._begin_profiling()

    def _is_outdated(self, plan: Plan) -> bool:
        return plan.staleness != self._staleness or (plan.defers and not self._may_defer)

    def _has_drifted(self) -> bool:
        times = self._typical_times()
        cause = self._drift.observe(*times) if times else None
        self._has_timed_network &= cause is not drift.Cause.WAITING
        return cause is not None

    def _typical_times(self) -> Sequence[float] | None:
        """Once in a window. The answer is read a step after the question, so that no rank waits."""
        answer, self._typical_step = self._typical_step, None
        times = answer() if answer else None
        if self._steps_left == 0:
            self._typical_step = self._gauge.ask_for_typical_step(drift.WINDOW)
            self._steps_left = drift.WINDOW
        return times

    def _begin_profiling(self) -> None:
        self._enter(_Phase.PROFILING, _MEASURED_STEPS)
        if self._staleness and self.profile is not None:
            return  # no plan keeps stale gradients from travelling during compute
        # Overlap hardly slows a GPU, and without it the step would be longer than stock DDP's.
        name = "single" if self._device == "cpu" else _planning.STOCK_DDP
        if self._settings.plan in _TIMING_FREE:
            name = str(self._settings.plan)
        self.plan = self._make(name, Network(self._gauge.ranks), lanes=1)

    def _end_profiling(self) -> None:
        workload = self._gauge.time_workload(self._workload, _MEASURED_STEPS)
        if workload is None:
            self._enter(_Phase.PROFILING, _MEASURED_STEPS)
            return
        self._workload = workload
        if not self._has_timed_network:
            self._network = self._gauge.time_network(workload, self._second_lane_from())
            self._has_timed_network = True
        # Steps that overlapped already include what that costs, and a GPU's is taken as nothing.
        is_cost_open = self._settings.plan != "wfbp" and not self._staleness
        is_cost_open &= self._device == "cpu"
        # A trial would not show it: a pass that computes varies by more than overlap costs.
        spare_core = not is_cost_open or self._gauge.has_spare_core()
        self._network = dataclasses.replace(self._network, spare_core=spare_core)
        self._set_slowdowns(1.0, 1.0)
        if is_cost_open and spare_core and self._settings.plan not in _TIMING_FREE:
            self.plan = self._planned_by_rank_0(lanes=1).plan
            if len(self.plan.groups) > 1:
                self._enter(_Phase.TRYING, _MEASURED_STEPS)
                return
        self._settle()

    def _second_lane_from(self) -> float:
        """How slow sending must be for a second lane to be tried. It takes a GPU's memory."""
        if self.lanes == 1 or self._settings.plan not in ("auto", "asc-wfbp"):
            return math.inf
        return self._workload.backward / 4 if self._settings.plan == "auto" else 0.0

    def _end_trial(self) -> None:
        costs = _planning.group_costs(self.plan, self._workload.buckets, self._network)
        sending = sum(cost.total for cost in costs)
        self._set_slowdowns(*self._gauge.slowdowns(_MEASURED_STEPS, sending))
        self._settle()

    def _settle(self) -> None:
        old = self.profile.plan if self.profile and self._network.spare_core else None
        profile = self.profile = self._planned_by_rank_0(self.lanes, old, defers=self._may_defer)
        self.plan = plan = profile.plan

        def predict() -> str:
            prediction = _planning.predict(profile.workload, profile.network, plan)
            return json.dumps([prediction.step, prediction.exposed])

        self._drift.expect(*json.loads(self._gauge.from_rank_0(predict)))
        self._enter(_Phase.WATCHING, drift.WINDOW)
        _LOG.info("plan %s: %d groups, %d lanes", plan.name, len(plan.groups), plan.lanes)

    def _enter(self, phase: _Phase, steps: int) -> None:
        self._phase, self._steps_left, self._typical_step = phase, steps, None

    def _set_slowdowns(self, compute: float, collectives: float) -> None:
        both = dataclasses.replace(
            self._network.interference, compute=compute, collectives=collectives
        )
        self._network = dataclasses.replace(self._network, interference=both)

    def _planned_by_rank_0(
        self, lanes: int, old: Plan | None = None, *, defers: bool = False
    ) -> Profile:
        workload, network = self._workload, self._network

        def make() -> str:
            plan = self._make(str(self._settings.plan), network, lanes, defers=defers)
            if old is not None and not self._is_outdated(old):
                new_step, old_step = (
                    _planning.predict(workload, network, each).step for each in (plan, old)
                )
                plan = plan if new_step < _WORTH_CHANGING * old_step else old
            return _planning.format_profile(Profile(workload, network, plan, self._device))

        return _planning.parse_profile(self._gauge.from_rank_0(make), "rank 0's profile")

    def _make(self, name: str, network: Network, lanes: int, *, defers: bool = False) -> Plan:
        only = self._settings.only_algorithm(self._gauge.hosts)
        return _planning.make_plan(
            self._workload,
            network,
            name,
            lanes=lanes,
            algorithms=None if only is None else (only,),
            compression=self._settings.compression,
            staleness=self._staleness,
            slack=True,
            overlap_forward=defers,
            # Which part is gathered first must not decide how an element is rounded.
            splits_groups=not self._settings.is_deterministic,
        )

    def _reuse(self, saved: Profile) -> None:
        """Takes the saved groups. The options and the device of this run decide the rest."""
        buckets = self._workload.buckets
        plan = saved.plan_for(self._workload.model, buckets)
        algorithm = self._settings.only_algorithm(self._gauge.hosts) or (
            "" if saved.device == self._device else "auto"
        )
        groups = tuple(
            dataclasses.replace(
                each,
                lane=each.lane % self.lanes,
                algorithm=algorithm or each.algorithm,
                deferred=each.deferred if self._settings.overlap_forward else 0.0,
            )
            for each in plan.groups
        )
        self.plan = Plan(plan.name, groups, self._settings.compression, self._settings.staleness)
        is_same_job = (saved.device, saved.network.ranks) == (self._device, self._gauge.ranks)
        cuts = [[each.parameters for each in side] for side in (buckets, saved.workload.buckets)]
        if is_same_job and cuts[0] == cuts[1]:
            self.profile = dataclasses.replace(saved, plan=self.plan)
