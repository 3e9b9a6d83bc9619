"""When a change in the step time leads to a new plan."""

from bucketline._hook.tuning.drift import Drift

USUAL, SLOW, FAST = 0.1, 0.2, 0.05  # a window's median step


def alarms(windows, predict=lambda window: window):
    drift, found = Drift(), []
    drift.expect(USUAL)
    for at, window in enumerate(windows):
        if drift.observe(window):
            found.append(at)
            drift.expect(predict(window))
    return found


def test_a_change_must_be_large_and_last():
    assert alarms([USUAL, SLOW, SLOW] * 20) == []
    assert alarms([USUAL] + [SLOW, FAST] * 20) == []
    assert alarms([USUAL] + [0.11] * 20) == []


def test_a_lasting_change_is_reported_once():
    assert alarms([USUAL] + [SLOW] * 50) == alarms([USUAL] + [FAST] * 50) == [3]


def test_a_change_right_after_profiling_is_seen_but_a_poor_prediction_costs_one_alarm():
    assert alarms([SLOW] * 50) == [2]
    assert len(alarms([SLOW] * 500, predict=lambda _: USUAL)) == 1


def test_steps_that_keep_changing_do_not_keep_the_hook_profiling():
    assert len(alarms(([USUAL] * 4 + [SLOW] * 4) * 50)) == 1


def test_after_many_alarms_a_change_is_still_seen_within_24_windows():
    assert alarms(([USUAL] * 100 + [SLOW] * 100) * 4)[-1] == 700 + 23
