"""Decides when the step time has changed for good."""

WINDOW = 10  # steps whose median counts as one observation

_CHANGED = 0.15
_MISPREDICTED = 0.3
_LEAST_SECONDS = 1e-3
_FEWEST_WINDOWS, _MOST_WINDOWS = 3, 24


class Drift:
    """Compares each window of steps with the first under a plan.

    Several in a row must differ the same way. That number doubles with each alarm, so that a job
    whose steps keep changing does not keep profiling.
    """

    def __init__(self) -> None:
        self._windows_needed = _FEWEST_WINDOWS
        self._was_mispredicted = False
        self.expect(0.0)

    def expect(self, step: float) -> None:
        """Starts over with a plan that should give this time."""
        self._predicted, self._usual = step, 0.0
        self._streak = 0  # positive for slower windows, negative for faster ones

    def observe(self, step: float) -> bool:
        """Takes a window's median step. Returns whether it is time to profile again."""
        self._usual = self._usual or self._first_window(step)
        if not _differ(step, self._usual, _CHANGED):
            self._streak = 0
        elif step > self._usual:
            self._streak = max(self._streak, 0) + 1
        else:
            self._streak = min(self._streak, 0) - 1
        if abs(self._streak) < self._windows_needed:
            return False
        self._windows_needed = min(2 * self._windows_needed, _MOST_WINDOWS)
        return True

    def _first_window(self, step: float) -> float:
        """A wrong prediction may mean that the steps have changed since they were profiled.

        After two wrong predictions in a row, trust the measurement.
        """
        was_mispredicted = self._was_mispredicted
        self._was_mispredicted = _differ(step, self._predicted, _MISPREDICTED)
        return self._predicted if self._was_mispredicted and not was_mispredicted else step


def _differ(one: float, other: float, share: float) -> bool:
    return abs(one - other) > max(share * min(one, other), _LEAST_SECONDS)
