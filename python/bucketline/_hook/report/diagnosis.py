"""Says what holds a step back. Where they disagree, measurements overrule the simulator."""

import statistics
from collections.abc import Sequence

from bucketline._hook.record.recorder import ForcedWait, Recorder, StepRecord
from bucketline._hook.record.stragglers import Stragglers, describe
from bucketline._planning import Prediction

# A wait has another cause if it is so many times the predicted one, and longer by this much of the
# step.
_FAR_LONGER, _UNEXPLAINED = 1.5, 0.05
_NOTABLE_ZERO_SHARE = 0.2
_LATEST_STEPS = 10


def is_held_by_a_straggler(stragglers: Stragglers) -> bool:
    """Not if the link costs far more, since the other ranks' gradients then matter little."""
    delays = [each.seconds - each.usual for each in stragglers.named]
    return bool(delays) and 2 * max(delays) >= stragglers.least_wait


def zero_step(recorder: Recorder, steps: Sequence[StepRecord]) -> float:
    """The typical step of ZeRO's optimizer, whose broadcasts pass by the hook, or else 0."""
    # By its name, since importing the class is slow and can warn.
    kinds = {base.__name__ for each in recorder.optimizers for base in each.__mro__}
    updated = [step for step in steps if step.start is not None and step.updated is not None]
    if "ZeroRedundancyOptimizer" not in kinds or not updated:
        return 0.0
    return statistics.median(recorder.clock.seconds(each.start, each.updated) for each in updated)


def usual_forced_wait(steps: Sequence[StepRecord]) -> ForcedWait | None:
    """What makes most of the latest steps wait for deferred all-gathers early, as an EMA does."""
    latest = steps[-_LATEST_STEPS:]
    forced = [step.deferral.forced_waits[0] for step in latest if step.deferral.forced_waits]
    return forced[-1] if 2 * len(forced) > len(latest) else None


def bottleneck(
    prediction: Prediction | None,
    step: float,
    wait: float,
    stragglers: Stragglers,
    since: int,
    zero: float = 0.0,
    forced: ForcedWait | None = None,
) -> str | None:
    """`step` and `wait` are this rank's from step `since` on, or zeros if none was timed."""
    if is_held_by_a_straggler(stragglers):
        return f"a straggler: {describe(stragglers.named)}"
    if not step:
        return prediction.bottleneck if prediction else None
    if zero > max(wait, _NOTABLE_ZERO_SHARE * step):
        return f"ZeRO: its step, with its broadcasts, takes {zero / step:.1%} of the step"
    expected, share = prediction.exposed if prediction else 0.0, f"{wait / step:.1%}"
    if wait <= _FAR_LONGER * expected + _UNEXPLAINED * step:
        if prediction is None or prediction.cause == "compute" or wait <= _UNEXPLAINED * step / 2:
            return f"compute: waiting for gradients takes only {share} of the step"
        return prediction.bottleneck
    if forced is not None:
        return (
            f"your loop: waiting takes {share} of the step, for {forced.cause}, at {forced.place}"
        )
    is_compared = stragglers.since >= since
    if is_compared and wait - stragglers.least_wait > (wait - expected) / 2:
        return (
            f"uneven ranks: this one waits for {share} of its step, but whichever comes last waits "
            f"only {stragglers.least_wait * 1e3:,.1f} ms"
        )
    if prediction is None:
        return f"waiting: it takes {share} of this rank's step"
    causes = "the host or the link is busier than when it was measured"
    return (
        f"waiting: it takes {share} of this rank's step, far more than predicted; "
        + ("" if is_compared else "another rank is slower, or ")
        + causes
    )
