"""Decides when step times have changed for good."""

import enum

WINDOW = 10  # steps whose median counts as one observation

_SHARE = 0.15
_LEAST_SECONDS = 1e-3
_FIRST_PATIENCE = 3
_MOST_PATIENCE = 96


class Cause(enum.Enum):
    COMPUTE = enum.auto()
    WAITING = enum.auto()  # so the network may be another


class Drift:
    """Compares each window of steps with the first under a plan.

    Several in a row must differ the same way. That number doubles with each alarm, so that a job
    whose steps keep changing does not keep planning, and falls again in calm times.
    """

    def __init__(self) -> None:
        self._patience = _FIRST_PATIENCE
        self.reset()

    def reset(self) -> None:
        self._usual: tuple[float, float] | None = None
        self._streak = 0  # positive for slower windows, negative for faster ones
        self._calm = 0

    def observe(self, step: float, wait: float) -> Cause | None:
        """Takes a window's typical step and wait. A step of 0 means that none was timed."""
        if step == 0:
            return None
        if self._usual is None:
            self._usual = (step, wait)
            return None
        usual_step, usual_wait = self._usual
        change = step - usual_step
        if abs(change) <= max(_SHARE * min(step, usual_step), _LEAST_SECONDS):
            self._streak = 0
            self._calm += 1
            if self._calm >= 10 * self._patience:
                self._patience, self._calm = max(_FIRST_PATIENCE, self._patience // 2), 0
            return None
        self._streak = max(self._streak, 0) + 1 if change > 0 else min(self._streak, 0) - 1
        if abs(self._streak) < self._patience:
            return None
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self.reset()
        return Cause.WAITING if abs(wait - usual_wait) > abs(change) / 4 else Cause.COMPUTE
