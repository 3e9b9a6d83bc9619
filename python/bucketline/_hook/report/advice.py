"""The changes that the report suggests, among those that this job can make."""

from collections.abc import Sequence
from typing import NamedTuple

from bucketline._hook.settings import Settings
from bucketline._planning import Advisor, Options, Prediction, Profile, predict

# The advice is worked out again only if compute has changed by this much.
_SCALE_STEP = 0.04


class Advice(NamedTuple):
    arguments: str  # to write
    step: float
    gain: float
    gradients: str  # "exact", "rounded" or "stale"


def compute_scale(prediction: Prediction, step: float, wait: float) -> float:
    """How many times as long compute takes now as in the few steps that were profiled."""
    if step <= wait or not prediction.busy:
        return 1.0
    return max(1, round((step - wait) / prediction.busy / _SCALE_STEP)) * _SCALE_STEP


def advise(
    profile: Profile,
    settings: Settings,
    hosts: Sequence[int],
    *,
    scale: float,
    may_defer: bool,
    is_sparse: bool,
) -> list[Advice]:
    workload, network, plan = profile.workload.slowed(scale), profile.network, profile.plan
    # A profile that was written by hand may have no times, and staleness begins after a warm-up.
    if not workload.compute or plan.staleness != settings.staleness:
        return []
    only, is_saved = settings.only_algorithm(hosts), isinstance(settings.plan, Profile)
    now = Options.of(plan)._replace(algorithm=only if only and only in network.curves else "auto")
    is_kept = {
        "plan": is_saved,
        "bucket_cap_mb": is_saved,
        "algorithm": is_saved or not settings.forgoes_other_algorithms,
        # Where it is on but defers nothing, the planner has found that deferring gains nothing.
        "overlap_forward": not plan.defers
        and (is_saved or settings.overlap_forward or not may_defer),
        "staleness": is_sparse,
        # Deterministic compression sends each parameter alone, which the simulator does not know.
        "compression": settings.is_deterministic and not plan.compression,
    }
    advisor = Advisor(
        workload, network, now, lanes=plan.lanes, splits_groups=not settings.is_deterministic
    )
    steps = advisor.what_ifs([name for name, kept in is_kept.items() if kept])
    before = predict(workload, network, plan).step
    # Staleness is refused while `overlap_forward` is on, even if that defers nothing.
    given = now._replace(overlap_forward=settings.overlap_forward)
    return [
        Advice(
            each.written_after(given if each.staleness else now),
            step,
            before / step,
            each.gradients,
        )
        for each, step in steps.items()
    ]
