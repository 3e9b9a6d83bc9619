"""Who is named, given made-up times of all ranks."""

import random

import pytest

from bucketline._hook.record.phases import Breakdown
from bucketline._hook.record.recorder import Deferral, ForcedWait, StepRecord
from bucketline._hook.record.stragglers import Stragglers
from bucketline._hook.report.diagnosis import bottleneck, usual_forced_wait
from bucketline._planning import predict
from planning.cases import linear, plan, workload

USUAL = (0.01, 0.1)  # outside the passes, and in them


class Job:
    def __init__(self, ranks):
        self.ranks = [Stragglers(rank, [f"host{n}" for n in range(ranks)]) for rank in range(ranks)]
        self.steps = 0

    def run(self, times, steps=10, wire=0.005, is_stale=False):
        """`times` has each rank's, or makes them for a step. A rank with None has joined."""
        numbers, own = range(self.steps, self.steps + steps), [{} for _ in self.ranks]
        self.steps += steps
        for number in numbers:
            parts = times() if callable(times) else times
            end = max(sum(each) for each in parts if each) + wire
            for shares, each in zip(own, parts, strict=True):
                if each:
                    shares[number] = Breakdown(*each, end - sum(each))
        sent = [each.figures(own[rank], numbers) for rank, each in enumerate(self.ranks)]
        for each in self.ranks:
            each.observe(list(map(max, zip(*sent, strict=True))), numbers, is_stale=is_stale)
        (named,) = {each.named for each in self.ranks}
        return {each.rank: each.part for each in named}


@pytest.mark.parametrize(
    ("times", "named"),
    [
        ([USUAL, USUAL, (0.41, 0.1)], {2: "outside"}),
        ([USUAL, (0.01, 0.2)], {1: "in"}),
        ([(0.41, 0.1), USUAL, (0.21, 0.1)], {0: "outside", 2: "outside"}),
        ([USUAL, (0.03, 0.1), USUAL, (0.01, 0.5)], {3: "in"}),
        ([USUAL, None, (0.41, 0.1)], {2: "outside"}),
        pytest.param([(0.01, 0.5), USUAL, (0.41, 0.1)], {2: "outside"}, id="0 waits in forward"),
        pytest.param([(0.41, 0.1), (0.01, 0.5)], {0: "outside"}, id="1 waits in forward"),
        pytest.param([USUAL, (0.05, 0.04), USUAL], {}, id="makes up for it"),
        pytest.param([USUAL, (0.015, 0.15), (0.015, 0.15)], {}, id="3 ranks on 2 cores"),
        pytest.param([(0.41, 0.1)] * 3, {}, id="all are slow"),
        pytest.param([(1e-4, 1e-3), (2e-3, 1e-3)], {}, id="within a time slice"),
        ([USUAL], {}),
    ],
)
def test_who_is_named(times, named):
    job = Job(len(times))
    assert [job.run(times) for _ in range(3)][-1] == named


def test_the_plainer_the_delay_the_sooner_it_is_named_and_it_is_dropped_at_once():
    for slow, windows in [((0.41, 0.1), 1), ((0.01, 0.5), 2), ((0.03, 0.1), 3)]:
        job = Job(2)
        named = [bool(job.run([USUAL, slow])) for _ in range(3)]
        assert named.index(True) == windows - 1
        assert not job.run([USUAL, USUAL])


@pytest.mark.parametrize("ranks", [2, 3, 64])
def test_noise_names_nobody(ranks):
    job, draw = Job(ranks), random.Random(ranks)

    def times():
        pauses = [draw.uniform(0, 0.05) + 2 * (draw.random() < 0.05) for _ in range(ranks)]
        return [(pause, draw.lognormvariate(-2.3, 0.3)) for pause in pauses]

    assert not any(job.run(times) for _ in range(1000 // ranks))


def test_with_staleness_only_a_rank_that_sets_the_pace_is_named():
    slow = [USUAL, (0.41, 0.1)]
    assert Job(2).run(slow, is_stale=True) == {1: "outside"}
    assert not Job(2).run(slow, wire=1, is_stale=True)
    waiting_for_the_loss = [(0.41, 0.1), (0.01, 0.5)]
    assert not Job(2).run(waiting_for_the_loss, is_stale=True)


@pytest.mark.parametrize(
    ("times", "factors"),
    [
        ([USUAL, (0.01, 0.2)], "rank 1 by 0.67, and the others' by 1.33"),
        ([USUAL, (0.02, 0.2)], "rank 1 by 0.63, and the others' by 1.37"),
        ([USUAL, None, USUAL, (0.01, 0.4)], "rank 3 by 0.33, and the others' by 1.33"),
        ([USUAL, (0.41, 0.1)], None),
        ([USUAL, USUAL], None),
    ],
)
def test_batches_that_would_level_unequal_ranks(times, factors):
    job = Job(len(times))
    for _ in range(3):
        job.run(times)
    expected = factors and f"to level the ranks, multiply the batch of {factors}"
    assert job.ranks[0].levelling() == expected


def test_a_wait_that_the_loop_forces_is_not_blamed_on_other_ranks():
    free = predict(workload([0.5], [4], forward=0.3), linear(0, 1e-9), plan([0]))
    ema = ForcedWait("lerp_ of a weight", "train.py:7", 1.0)
    steps = [StepRecord(n, 0, 0, [], Deferral(forced_waits=[ema] * (n > 3))) for n in range(10)]
    assert usual_forced_wait(steps[:6]) is None
    sentence = bottleneck(free, 0.9, 0.2, Job(2).ranks[0], 0, forced=usual_forced_wait(steps))
    assert sentence.startswith("your loop") and sentence.endswith("at train.py:7")


def test_a_lasting_straggler_gets_one_warning(caplog):
    job = Job(3)
    job.run([USUAL, USUAL, (0.4, 0.1)], steps=4)
    assert not caplog.records
    for slow in [(0.4, 0.1)] * 3 + [USUAL] + [(0.4, 0.1)] * 3:
        job.run([USUAL, USUAL, slow])
    (record,) = caplog.records
    assert "rank 2 (on host2) spends 400 ms a step outside forward and backward" in record.message


def test_the_bottleneck_never_contradicts_the_measured_wait():
    free = predict(workload([0.5], [4], forward=0.3), linear(0, 1e-9), plan([0]))
    job, draw = Job(3), random.Random(0)
    own = job.ranks[0]
    assert "takes only 2.0%" in bottleneck(free, 0.8, 0.016, own, 0)
    assert "another rank is slower, or" in bottleneck(free, 0.9, 0.083, own, 0)
    job.run(lambda: draw.sample([USUAL, USUAL, (0.1, 0.1)], 3))
    assert bottleneck(free, 0.9, 0.083, own, 0).startswith("uneven ranks")
    job.run([USUAL] * 3, wire=0.083)
    assert "predicted; the host or the link" in bottleneck(free, 0.9, 0.083, own, 0)
    for wire, cause in [(0.4, "a straggler: rank 2"), (1.5, "waiting")]:
        assert job.run([USUAL, USUAL, (0.61, 0.1)], wire=wire)
        assert bottleneck(free, 0.71 + wire, 0.6 + wire, own, 0).startswith(cause)
