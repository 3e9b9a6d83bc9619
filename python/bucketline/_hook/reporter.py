"""Gathers a hook's report."""

import functools

from bucketline._hook.hook import Hook
from bucketline._hook.record.advice import Advice, advise
from bucketline._hook.record.overlap import overlap_rows
from bucketline._hook.record.report import Report, make_report
from bucketline._hook.settings import Settings
from bucketline._planning import Profile


class Reporter:
    """It keeps the advice for a profile, since each piece takes a new plan."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._advised: tuple[Profile, float, bool] | None = None
        self._advice: list[Advice] = []

    def report(self, hook: Hook) -> Report:
        tuner, rows = hook.tuner, []
        if self._settings.overlap_forward and tuner.has_settled:
            rows = overlap_rows(hook.recorder, tuner.plan, hook.objection_to_deferring)
        return make_report(
            hook.steps,
            hook.recorder,
            hook.layout,
            hook.gauge.stragglers,
            tuner.plan,
            tuner.profile,
            has_settled=tuner.has_settled,
            advise=functools.partial(self._advise, hook),
            further_rows=rows,
        )

    def _advise(self, hook: Hook, profile: Profile, scale: float) -> list[Advice]:
        may_defer = hook.could_defer()
        if self._advised != (profile, scale, may_defer):
            self._advised = profile, scale, may_defer
            self._advice = advise(
                profile,
                self._settings,
                hook.context.hosts,
                scale=scale,
                may_defer=may_defer,
                is_sparse=hook.has_sparse,
            )
        return self._advice
