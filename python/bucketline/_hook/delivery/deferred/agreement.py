"""What the ranks settle among themselves: whether to go on deferring, and that they are alike."""

import collections
from collections.abc import Sequence

import torch

from bucketline._errors import MismatchError
from bucketline._hook.control import Control, Poll
from bucketline._hook.record.clock import Clock, Mark
from bucketline._hook.record.recorder import StepRecord

COMPILED = "torch.compile needs all weights at once; compile the model's blocks one by one"
_FORCED = "the training loop needs the gradients before the next forward pass"
_BY_WEIGHT = (None, _FORCED, COMPILED)
# After so many steps in a row that forced a wait for most of the late bytes, deferring stops.
_MOST_FORCED_STEPS = 16
STEPS_PER_CHECKSUM = 256
# A GPU has long passed the sum by then, so reading it costs the host no wait.
_STEPS_UNTIL_READING = 16


class Vote:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._forced_steps = 0
        self._poll: Poll | None = None
        self.reason_to_stop: str | None = None

    def cast(self, step: StepRecord, *, is_compiled: bool) -> None:
        """Only the first call of a backward pass counts. It does not wait."""
        if self._poll is None:
            is_forced = any(each.reach > 0.5 for each in step.deferral.forced_waits)
            self._forced_steps = self._forced_steps + 1 if is_forced else 0
            own = _FORCED if self._forced_steps >= _MOST_FORCED_STEPS else None
            weight = _BY_WEIGHT.index(COMPILED if is_compiled else own)
            self._poll = self._control.poll([weight], "max")

    def count(self) -> None:
        poll, self._poll = self._poll, None
        if poll is not None:
            self.reason_to_stop = _BY_WEIGHT[int(poll.result()[0])]

    def forget(self) -> None:
        self.reason_to_stop, self._forced_steps = None, 0


class Checksums:
    """The last guard against an update that was lost or doubled.

    Stock DDP lets replicas differ too, if they start so or a rank has joined. Then it stops.
    """

    def __init__(self, control: Control, parameters: Sequence[torch.Tensor], clock: Clock) -> None:
        self._control, self._clock = control, clock
        self._parameters = [each for each in parameters if type(each) is torch.nn.Parameter]
        self._steps = 0
        self._is_on, self._has_joined = bool(self._parameters), False
        self._sum: tuple[torch.Tensor, Mark]

    def count_step(self, *, is_active: bool) -> None:
        """From the first step that defers, while nothing is locked."""
        rounds, step = divmod(self._steps, STEPS_PER_CHECKSUM)
        self._steps += 1
        self._has_joined |= not is_active
        if self._is_on and step == 0:
            total = torch.stack(list(map(_sum_of_bits, self._parameters))).sum()
            self._sum = total.to("cpu", non_blocking=True), self._clock.now()
        elif self._is_on and step == _STEPS_UNTIL_READING:
            self._clock.reach(self._sum[1])
            rank, size = self._control.context.rank, self._control.context.world_size
            own = [int(self._sum[0]) if at == rank else 0 for at in range(size)]
            *sums, joined = self._control.combine([*own, self._has_joined], "sum")
            usual = collections.Counter(sums).most_common(1)[0][0]
            others = [at for at, each in enumerate(sums) if each != usual]
            self._is_on = not joined and not others
            if others and rounds and not joined:
                error = MismatchError(
                    f"the weights of rank {', '.join(map(str, others))} differ from those of rank "
                    f"{sums.index(usual)}, but were equal {STEPS_PER_CHECKSUM + step} steps ago. "
                    "Restart from an earlier checkpoint, and leave out overlap_forward if your "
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
