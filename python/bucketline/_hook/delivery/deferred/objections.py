"""The reasons for which all ranks stop deferring together."""

from bucketline._hook.control import Control, Poll
from bucketline._hook.record.recorder import StepRecord

# After so many steps in a row that forced a wait for most of the late bytes, deferring stops.
_MOST_FORCED_STEPS = 16
COMPILED = "torch.compile reads parameters without asking"
_FORCED = "the training loop needs the gradients before the next forward pass"
_BY_WEIGHT = (None, _FORCED, COMPILED)


class Objections:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._forced_steps = 0
        self._poll: Poll | None = None
        self.agreed: str | None = None

    def ask(self, step: StepRecord, *, is_compiled: bool) -> None:
        """Only the first call of a backward pass counts. It does not wait."""
        if self._poll is None:
            is_forced = any(each.reach > 0.5 for each in step.deferral.forced_waits)
            self._forced_steps = self._forced_steps + 1 if is_forced else 0
            own = _FORCED if self._forced_steps >= _MOST_FORCED_STEPS else None
            weight = _BY_WEIGHT.index(COMPILED if is_compiled else own)
            self._poll = self._control.poll([weight], "max")

    def hear(self) -> None:
        poll, self._poll = self._poll, None
        if poll is not None:
            self.agreed = _BY_WEIGHT[int(poll.result()[0])]

    def forget(self) -> None:
        self.agreed, self._forced_steps = None, 0
