import os
import warnings
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from frameworks import STALE_INT8, act_as_if_under_torchrun, examples
from lightning.pytorch.callbacks import EMAWeightAveraging, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning_learners import ByHand, Counting, Failing, Learner

import bucketline
from bucketline.integrations.lightning import BucketlineStrategy
from hook.deferring import counting_deferred_steps, write_plan
from manual import run_sample
from prerequisites import needs_packages
from ranks import run_ranks

pytestmark = needs_packages("lightning")


def loader():
    return torch.utils.data.DataLoader(examples(24), 2)


def fit(strategy, folder, learner=None, resume=None, **arguments):
    """Returns the learner. On 2 ranks an epoch is 3 steps of 2 batches."""
    usual = {
        "devices": 2,
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "limit_val_batches": 0,
        "barebones": True,
    }
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        default_root_dir=folder,
        **usual | arguments,
    )
    learner = learner or Learner()
    trainer.fit(learner, loader(), ckpt_path=resume)
    return learner


def assert_same_weights(actual, expected, **tolerances):
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), **tolerances)


def _trains_like_ddp(folder):
    actual = fit(BucketlineStrategy(plan="wfbp", timeout=60), folder)
    assert_same_weights(actual, fit("ddp", folder))
    assert actual.counts == (6, 3)
    assert bucketline.state_of(actual).report().steps == 6

    # Lightning itself flushes the first pass of a static graph, from outside autograd.
    for ddp in ({}, {"static_graph": True}):
        by_hand, stock = (
            fit(strategy(**ddp), folder, ByHand(), accumulate_grad_batches=1)
            for strategy in (BucketlineStrategy, DDPStrategy)
        )
        assert_same_weights(by_hand, stock)
        assert by_hand.counts[0] >= 12


def _defers_updates(folder):
    plan = write_plan(Learner(), folder / f"plan {dist.get_rank()}.json")
    usual = {"max_epochs": 4, "accumulate_grad_batches": 1, "barebones": False}
    for learner, clipping in ((Learner, {"gradient_clip_val": 0.1}), (ByHand, {})):
        strategy = BucketlineStrategy(overlap_forward=True, plan=plan, bucket_cap_mb=1e-6)
        with counting_deferred_steps() as counts:
            actual = fit(strategy, folder, learner(), **usual, **clipping)
        assert_same_weights(actual, fit("ddp", folder, learner(), **usual, **clipping))
        if learner is Learner:
            assert sum(map(bool, counts)) >= 18, counts
        else:
            assert "off, because no forward pass" in str(bucketline.state_of(actual).report())


def _averages_late(folder):
    """Validation swaps the average in, and the end of training copies it into the model."""
    plan = write_plan(Learner(), folder / f"plan {dist.get_rank()}.json", shares=(1,))
    ours = BucketlineStrategy(overlap_forward=True, plan=plan, bucket_cap_mb=1e-6)
    usual = {"max_epochs": 3, "accumulate_grad_batches": 1, "limit_val_batches": 1}
    with counting_deferred_steps() as counts:
        actual, expected = (
            fit(strategy, folder, Counting(), callbacks=[EMAWeightAveraging(decay=0.7)], **usual)
            for strategy in (ours, "ddp")
        )
    assert_same_weights(actual, expected)
    torch.testing.assert_close(actual.batches, expected.batches)
    assert sum(map(bool, counts)) >= 12, counts


def _resumes(folder):
    for options in (STALE_INT8, {**STALE_INT8, "compression": None}):
        unbroken = fit(BucketlineStrategy(**options), folder)
        half = fit(BucketlineStrategy(**options), folder, max_epochs=1)
        half.trainer.save_checkpoint(folder / "half.ckpt")
        resumed = fit(BucketlineStrategy(**options), folder, resume=folder / "half.ckpt")
        assert_same_weights(resumed, unbroken, rtol=0, atol=0)
        assert resumed.counts[0] == 6
        dist.barrier()


def _finds_the_scaler(folder):
    # The scale doubles at every step, so a hook that had not found the scaler would be far off.
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0, growth_interval=1))
    scaled, exact = (
        fit(BucketlineStrategy(staleness=1, warmup_steps=1), folder, plugins=plugins)
        for plugins in ([plugin], [])
    )
    assert_same_weights(scaled, exact, rtol=0, atol=1e-3)


def _validates_and_fits_again(folder):
    learner = fit(BucketlineStrategy(), folder, limit_val_batches=1)
    trainer = learner.trainer
    assert trainer.validate(learner, loader(), verbose=False) is not None
    trainer.fit_loop.max_epochs = 3
    trainer.fit(learner, loader())
    assert learner.counts[0] == 3


def _names_a_rank_that_raised(folder):
    kind = LookupError if dist.get_rank() == 1 else bucketline.PeerError
    with pytest.raises(kind, match=r"a bad batch|rank 1"):
        fit(BucketlineStrategy(), folder, Failing(), accumulate_grad_batches=1)


def _writes_an_emergency_checkpoint(folder):
    """Rank 0 hears of rank 1's exception at once, and each resumes with its own rounding errors."""
    saver = OnExceptionCheckpoint(folder, "emergency")
    options = {"accumulate_grad_batches": 1, "barebones": False, "callbacks": [saver]}
    with (
        pytest.raises((LookupError, bucketline.PeerError), match=r"a bad batch|rank 1"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        fit(BucketlineStrategy(compression="int8"), folder, failed := Failing(), **options)
    strategy = BucketlineStrategy(compression="int8")
    with mock.patch.object(BucketlineStrategy, "global_rank", dist.get_rank()):
        (saved,) = strategy.load_checkpoint(saver.ckpt_path)["bucketline"]
    assert (saved["steps"], saved["rank"]) == (2, dist.get_rank())
    if dist.get_rank() == 1:
        own = bucketline.state_of(failed).state_dict()["residuals"]
        assert own
        torch.testing.assert_close(saved["residuals"], own, rtol=0, atol=0)


def _on_two_ranks(folder):
    act_as_if_under_torchrun()
    os.chdir(folder)
    _defers_updates(folder)
    _averages_late(folder)
    for case in (_trains_like_ddp, _resumes, _finds_the_scaler, _validates_and_fits_again):
        case(folder)
    names = run_sample("frameworks.md", "Lightning", module=Learner(), loader=loader())
    assert names["module"].counts[0] == 6
    _names_a_rank_that_raised(folder)
    _writes_an_emergency_checkpoint(folder)


def test_the_strategy_on_two_ranks(tmp_path):
    """One set of processes does it all, as importing Lightning takes seconds."""
    run_ranks(2, _on_two_ranks, tmp_path)


def _starting_its_own_ranks(folder):
    dist.destroy_process_group()
    spawned = fit(BucketlineStrategy(start_method="spawn", plan="wfbp"), folder)
    assert spawned.counts == (6, 3)
    assert_same_weights(spawned, fit("ddp_fork", folder))

    alone = fit(BucketlineStrategy(), folder, devices=1)
    assert alone.counts[0] == 12
    assert_same_weights(alone, fit("ddp", folder, devices=1))


def test_the_strategy_spawns_ranks_or_runs_alone(tmp_path):
    run_ranks(1, _starting_its_own_ranks, tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"compression": "zip"}, ValueError, "compression must be"),
        ({"ddp_comm_hook": print}, ValueError, "its own comm hook"),
        ({"stalenes": 1}, TypeError, "'stalenes' is neither an argument of DDPStrategy or Dist"),
    ],
)
def test_a_bad_option_is_refused_before_any_rank_starts(options, error, words):
    with pytest.raises(error, match=words):
        BucketlineStrategy(**options)
