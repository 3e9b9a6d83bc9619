"""What the ranks settle in one small message a step: whether to go on, and that they are alike."""

import collections
import math

import torch

from bucketline._errors import MismatchError
from bucketline._hook.backward import Backward
from bucketline._hook.control import AsyncResult, Control
from bucketline._hook.record.clock import Clock

COMPILED = "torch.compile needs all weights at once; compile the model's blocks one by one"
_FORCED = "the training loop needs the gradients before the next forward pass"
_REASONS = (None, _FORCED, COMPILED)  # the last that any rank has counts
# After so many steps in a row that forced a wait for most of the late bytes, deferring stops.
_MOST_FORCED_STEPS = 16
STEPS_PER_CHECKSUM = 256
# A GPU has long passed the sum by then, so reading it costs the host no wait.
_STEPS_UNTIL_READING = 16


class Agreement:
    """The checksums are the last guard against an update that was lost or doubled.

    Stock DDP lets replicas differ too, if they start so or a rank has joined. Then they stop.
    """

    reason_to_stop: str | None = None
    _answer: AsyncResult | None = None
    _forced_steps = _steps = 0  # the latter from the first step that defers
    _has_joined = False

    def __init__(self, control: Control, parameters: list[torch.Tensor], clock: Clock) -> None:
        self._control, self._clock = control, clock
        self._parameters = [each for each in parameters if type(each) is torch.nn.Parameter]

    def ask(self, backward: Backward, *, is_compiled: bool) -> None:
        """At a step's first bucket, when nothing is locked. It does not wait."""
        if not backward.defers and not self._steps:
            return
        self._has_joined |= not backward.is_active
        checksums = self._checksums() if self._parameters else []
        self._steps += 1
        if backward.defers or checksums:
            is_forced = any(each.reach > 0.5 for each in backward.step.deferral.forced_waits)
            self._forced_steps = self._forced_steps + 1 if is_forced else 0
            own = _FORCED if self._forced_steps >= _MOST_FORCED_STEPS else self.reason_to_stop
            reason = _REASONS.index(COMPILED if is_compiled else own)
            self._answer = self._control.all_reduce_async(
                [reason, self._has_joined, *checksums], "max"
            )

    def read_answer(self) -> None:
        answer, self._answer = self._answer, None
        if answer is None:
            return
        reason, has_joined, *checksums = answer.result()
        self.reason_to_stop = _REASONS[int(reason)]
        if len(set(checksums)) > 1 and not has_joined and self._steps > STEPS_PER_CHECKSUM:
            self._fail(checksums)
        if len(set(checksums)) > 1 or has_joined:
            self._parameters = []

    def try_again(self) -> None:
        self.reason_to_stop, self._forced_steps = None, 0

    def _checksums(self) -> list[float]:
        """A place for each rank, in the steps that compare them."""
        step, context = self._steps % STEPS_PER_CHECKSUM, self._control.context
        if step == 0:
            total = torch.stack(list(map(_sum_of_bits, self._parameters))).sum()
            self._sum, self._summed_at = total.to("cpu", non_blocking=True), self._clock.now()
        if step != _STEPS_UNTIL_READING:
            return []
        self._clock.reach(self._summed_at)
        return [
            int(self._sum) if at == context.rank else -math.inf for at in range(context.world_size)
        ]

    def _fail(self, checksums: list[float]) -> None:
        usual = collections.Counter(checksums).most_common(1)[0][0]
        others = [rank for rank, each in enumerate(checksums) if each != usual]
        error = MismatchError(
            f"the weights of rank {', '.join(map(str, others))} differ from those of rank "
            f"{checksums.index(usual)}, but were equal {STEPS_PER_CHECKSUM + _STEPS_UNTIL_READING} "
            "steps ago. Restart from an earlier checkpoint, and leave out overlap_forward if your "
            "program changes the weights of some ranks alone",
            others,
        )
        self._control.context.fail(error)
        raise error


def _sum_of_bits(parameter: torch.Tensor) -> torch.Tensor:
    """It wraps around, so the order of adding does not matter."""
    values = parameter.detach()
    values = torch.view_as_real(values) if values.is_complex() else values
    integer = {2: torch.int16, 4: torch.int32}.get(values.element_size(), torch.int64)
    return values.view(integer).sum(dtype=integer).int()
