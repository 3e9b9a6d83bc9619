import importlib.util

import pytest
import torch
import torch.distributed as dist
from frameworks import STALE_INT8, Regression, act_as_if_under_torchrun, examples

import bucketline
from ranks import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")


def fit(strategy, epochs, folder, resume=None, **arguments):
    """Returns the weights, the trainer and the hook's report. An epoch is 3 steps of 2 batches."""
    import lightning

    class Learner(lightning.LightningModule):
        report = None

        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

        def on_train_end(self):
            if strategy != "ddp":
                self.report = bucketline.state_of(self.trainer.strategy.model).report()

    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=dist.get_world_size(),
        max_epochs=epochs,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        barebones=True,
        **arguments,
    )
    learner = Learner()
    trainer.fit(learner, torch.utils.data.DataLoader(examples(24), 2), ckpt_path=resume)
    return learner.state_dict(), trainer, learner.report


def _lightning(folder):
    from bucketline.integrations.lightning import BucketlineStrategy

    act_as_if_under_torchrun()
    actual, _, report = fit(BucketlineStrategy(plan="wfbp", timeout=60), 2, folder)
    torch.testing.assert_close(actual, fit("ddp", 2, folder)[0])
    assert (report.steps, report.collectives_per_step) == (6, 3)

    for options in (STALE_INT8, {**STALE_INT8, "compression": None}):
        unbroken = fit(BucketlineStrategy(**options), 2, folder)[0]
        fit(BucketlineStrategy(**options), 1, folder)[1].save_checkpoint(folder / "half.ckpt")
        resumed, _, report = fit(BucketlineStrategy(**options), 2, folder, folder / "half.ckpt")
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert report.steps == 6
        dist.barrier()

    from lightning.pytorch.plugins import MixedPrecision

    def scaled(scale):
        scaler = torch.amp.GradScaler("cpu", scale, growth_interval=1)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        return fit(BucketlineStrategy(staleness=1, warmup_steps=1), 2, folder, plugins=[plugin])[0]

    # The scale doubles at every step, so a hook that had not found the scaler would be far off.
    exact = fit(BucketlineStrategy(staleness=1, warmup_steps=1), 2, folder)[0]
    torch.testing.assert_close(scaled(64.0), exact, rtol=0, atol=1e-3)

    with pytest.raises(ValueError, match="compression must be"):
        BucketlineStrategy(compression="zip")
    with pytest.raises(ValueError, match="its own comm hook"):
        BucketlineStrategy(ddp_comm_hook=print)


def test_the_strategy_trains_like_ddp_and_resumes_from_lightnings_checkpoints(tmp_path):
    """One set of processes does it all, as importing Lightning takes seconds."""
    run_ranks(2, _lightning, tmp_path)
