"""Whether Bucketline is worth adopting, and with which options."""

from typing import Literal, NamedTuple

from bucketline._planning.planners.advice import DEFAULTS, WORTH_IT, Options
from bucketline._planning.planners.comparison import Comparison

Answer = Literal["yes", "as-tuned-ddp", "with-changed-gradients", "no"]


class Verdict(NamedTuple):
    answer: Answer
    options: Options
    step: float

    @property
    def line(self) -> str | None:
        """What to write in place of DistributedDataParallel(model), if anything."""
        arguments = ", ".join(filter(None, ["model", self.options.written_after(DEFAULTS)]))
        return None if self.answer == "no" else f"model = bucketline.wrap({arguments})"


def verdict(comparison: Comparison) -> Verdict:
    """Exact gradients come first. Staleness costs accuracy, so it is kept only if it was given."""
    given, rivals = comparison.options, comparison.rivals
    steps = {} if comparison.removal else {given: comparison.auto.step}
    steps |= comparison.alternatives
    steps = {each: step for each, step in steps.items() if each.staleness <= given.staleness}
    as_given = [each for each in steps if each.compression in (None, given.compression)]
    options = min(as_given, key=steps.__getitem__)
    if steps[options] * WORTH_IT > rivals.stock:
        fastest = min(steps, key=steps.__getitem__)
        if steps[fastest] * WORTH_IT >= rivals.stock:
            return Verdict("no", options, steps[options])
        options = fastest
    step = steps[options]
    if not options.is_exact:
        return Verdict("with-changed-gradients", options, step)
    return Verdict(
        "yes" if step * WORTH_IT <= rivals.best_buckets else "as-tuned-ddp", options, step
    )
