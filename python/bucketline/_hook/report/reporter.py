"""Gathers a hook's report."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from bucketline import _planning
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.delivery.deferred.prospects import could_defer
from bucketline._hook.hook import Hook
from bucketline._hook.record.stragglers import describe
from bucketline._hook.report import diagnosis
from bucketline._hook.report.advice import Advice, advise, compute_scale
from bucketline._hook.report.fields import GroupReport, Report
from bucketline._hook.report.overlap import overlap_rows
from bucketline._hook.report.rows import advice_rows, group_rows, summary_rows
from bucketline._hook.settings import Settings
from bucketline._planning import Bucket, Plan, Profile


class Reporter:
    """It keeps the advice for a profile, since each piece takes a new plan."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._advised: tuple[Profile, float, bool] | None = None
        self._advice: list[Advice] = []

    def report(self, hook: Hook) -> Report:
        """Describes the profile's plan, or until there is one the plan that is running."""
        if not hook.receiver.layout:
            return Report(hook.receiver.steps)
        profile, has_settled = hook.tuner.profile, hook.tuner.has_settled
        plan, stragglers = profile.plan if profile else hook.tuner.plan, hook.comparison.stragglers
        buckets = [bucket.describe() for bucket in hook.receiver.layout]
        ran = hook.recorder.under(plan)
        measured, exposed = hook.recorder.typical(ran)
        prediction = _planning.predict(profile.workload, profile.network, plan) if profile else None
        is_held = diagnosis.is_held_by_a_straggler(stragglers)
        since, bottleneck = ran[0].number if ran else hook.receiver.steps, None
        advice: Sequence[Advice] = ()
        # Options could only hide what a straggler costs, and an old profile no longer tells.
        if profile and prediction and has_settled and not is_held:
            wait = stragglers.least_wait if stragglers.since >= since else exposed
            advice = self._advise(hook, profile, compute_scale(prediction, measured, wait))
        zero, forced = diagnosis.zero_step(hook.recorder, ran), diagnosis.usual_forced_wait(ran)
        if prediction or has_settled or is_held:
            bottleneck = diagnosis.bottleneck(
                prediction, measured, exposed, stragglers, since, zero, forced
            )
        sent = [(step.wire_bytes, step.unpacked_bytes) for step in ran]
        # The median passes over a step with probes.
        is_counted = sent and hook.tuner.profiler.uses_own_channels
        wire, unpacked = statistics.median_low(sent) if is_counted else (None, None)
        report = Report(
            steps=hook.receiver.steps,
            plan=plan.name,
            groups=_groups(plan, hook.receiver.layout, buckets),
            predicted_step_ms=prediction.step * 1e3 if prediction else None,
            measured_step_ms=measured * 1e3 if measured else None,
            exposed_ms=exposed * 1e3 if measured else None,
            collectives_per_step=ran[-1].collectives if ran else len(plan.groups),
            bytes_per_step=_planning.bytes_sent(plan, buckets),
            wire_bytes_per_step=wire,
            bottleneck=bottleneck,
            step_ms_with={each.arguments: each.step * 1e3 for each in advice},
            slow_ranks=tuple(each.rank for each in stragglers.named),
        )
        rows = summary_rows(report, has_settled, unpacked)
        if stragglers.named and not is_held:
            rows.append(("straggler", describe(stragglers.named)))
        if levelling := stragglers.levelling():
            rows.append(("batches", levelling))
        if zero:
            rows.append(
                ("ZeRO", f"{zero * 1e3:,.2f} ms a step to update and broadcast the weights")
            )
        if self._settings.overlap_forward and has_settled:
            rows += overlap_rows(hook.recorder, hook.tuner.plan, hook.reason_not_to_defer)
        rows += advice_rows(advice)
        if prediction or has_settled:
            rows += group_rows(report.groups)
        return replace(report, _rows=rows)

    def _advise(self, hook: Hook, profile: Profile, scale: float) -> list[Advice]:
        may_defer = could_defer(hook.module, hook.recorder.optimizers)
        if self._advised != (profile, scale, may_defer):
            self._advised = profile, scale, may_defer
            self._advice = advise(
                profile,
                self._settings,
                hook.context.hosts,
                scale=scale,
                may_defer=may_defer,
                is_sparse=hook.module.has_sparse,
            )
        return self._advice


def _groups(plan: Plan, layout: Layout, buckets: Sequence[Bucket]) -> tuple[GroupReport, ...]:
    return tuple(
        GroupReport(
            tuple(name for index in group.buckets for name in layout[index].names),
            group.bytes(buckets),
            group.lane,
            group.algorithm,
        )
        for group in plan.groups
    )
