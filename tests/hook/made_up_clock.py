"""Lets a test say how long each part of a step takes, whatever else the machine is doing."""

from bucketline._hook.record.clock import Clock

_now = 0.0


def use_made_up_clock():
    """From now on, the hooks of this process see time pass only in `spend`."""
    Clock.now = _read


def spend(seconds):
    global _now
    _now += seconds


def _read(_clock):
    spend(1e-6)  # so that no part of a step is empty
    return _now
