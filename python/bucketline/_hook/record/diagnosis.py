"""Says what holds a step back. Where they disagree, measurements overrule the simulator."""

from bucketline._hook.record.stragglers import Stragglers, describe
from bucketline._planning import Prediction

# A wait has another cause if it is so many times the predicted one, and longer by this much of the
# step.
_FAR_LONGER, _UNEXPLAINED = 1.5, 0.05


def is_held_by_a_straggler(stragglers: Stragglers) -> bool:
    """Not if the link costs far more, since the other ranks' gradients then matter little."""
    delays = [each.seconds - each.usual for each in stragglers.named]
    return bool(delays) and 2 * max(delays) >= stragglers.least_wait


def bottleneck(
    prediction: Prediction | None, step: float, wait: float, stragglers: Stragglers, since: int
) -> str | None:
    """`step` and `wait` are this rank's from step `since` on, or zeros if none was timed."""
    if is_held_by_a_straggler(stragglers):
        return f"a straggler: {describe(stragglers.named)}"
    if not step:
        return prediction.bottleneck if prediction else None
    expected, share = prediction.exposed if prediction else 0.0, f"{wait / step:.1%}"
    if wait <= _FAR_LONGER * expected + _UNEXPLAINED * step:
        if prediction is None or prediction.cause == "compute" or wait <= _UNEXPLAINED * step / 2:
            return f"compute: waiting for gradients takes only {share} of the step"
        return prediction.bottleneck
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
