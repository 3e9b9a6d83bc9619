"""The changes that the report suggests, among those that this job can make."""

from collections.abc import Sequence
from typing import NamedTuple

from bucketline._hook.settings import Settings
from bucketline._planning import Advisor, Options, Prediction, Profile, predict

COARSE_BUCKETS = "buckets"
# The advice is worked out again only if compute has changed by this much.
_SCALE_STEP = 0.04


class Advice(NamedTuple):
    label: str
    arguments: str  # to write
    step: float
    gain: float
    remark: str = ""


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
    """What keeps or makes the gradients exact comes first."""
    only, now = settings.only_algorithm(hosts), Options.of(profile.plan)
    # A profile that was written by hand may have no times, and staleness begins after a warm-up.
    if not profile.workload.compute or now.staleness != settings.staleness:
        return []
    is_saved = isinstance(settings.plan, Profile)
    advisor = Advisor(
        profile.workload.slowed(scale),
        profile.network,
        profile.plan,
        # Where it is on already, the planner has found that deferring gains nothing.
        may_defer=may_defer and not settings.overlap_forward and not is_saved,
        algorithms=[only] if only and only in profile.network.curves else None,
        splits_groups=not settings.is_deterministic,
    )
    advice, before = [], predict(advisor.workload, profile.network, profile.plan).step

    def add(label: str, arguments: str, step: float, remark: str = "") -> None:
        advice.append(Advice(label, arguments, step, before / step, remark))

    if removal := advisor.removal():
        left = removal.options
        codec = None if left.compression else now.compression
        useless = Options(False, codec, now.staleness - left.staleness).written_after(Options())
        effect = "makes the step slower" if removal.step * 1.02 < before else "gains nothing"
        remark = f"{useless} changes the gradients and {effect}, so turn it off"
        add("turn off", _written(left, now, settings), removal.step, remark)
    if not is_saved and (under_auto := advisor.step_under_auto()):
        remark = f'plan="{settings.plan}" makes the step slower, so turn it off'
        add("turn off", 'plan="auto"', under_auto, remark)
    if (
        settings.forgoes_other_algorithms
        and not is_saved
        and (with_any := advisor.step_with_any_algorithm())
    ):
        remark = f'algorithm="{only}" makes the step slower, so turn it off'
        add("turn off", 'algorithm="auto"', with_any, remark)
    if not is_saved and (finer := advisor.finer_buckets()):
        add(COARSE_BUCKETS, f"bucket_cap_mb={finer.bucket_cap_mb:g}", finer.step)
    for options, step in {} if removal else advisor.additions().items():
        # Deterministic compression sends each parameter alone, which the simulator does not know.
        is_unknown = settings.is_deterministic and options.compression != now.compression
        if not is_unknown and not (options.staleness and is_sparse):
            add("adding", _written(options, now, settings), step)
    return advice


def _written(options: Options, now: Options, settings: Settings) -> str:
    """Staleness is refused while `overlap_forward` is on, even if that defers nothing."""
    if options.staleness:
        now = now._replace(overlap_forward=settings.overlap_forward)
    return options.written_after(now)
