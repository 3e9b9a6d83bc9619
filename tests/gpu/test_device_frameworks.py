"""Lightning and the Transformers Trainer, on either device."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from on_device import die_once, each_device_or_stand_in, run_on

import bucketline
from bucketline import _streams
from integrations.frameworks import Regression, act_as_if_under_torchrun, examples
from prerequisites import needs_packages


def _on_rank_1_die_in_step(number, device, module, last_saved):
    passes = iter(range(1, 1000))

    def count(*_):
        if dist.get_rank() == 1 and next(passes) == number:
            die_once(device, last_saved.exists)

    module.register_forward_pre_hook(count)


def _lightning(folder, device):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from bucketline.integrations.lightning import BucketlineStrategy
    from integrations.lightning_learners import Learner

    def fit(strategy, learner, **saving):
        ranks_a_host = int(os.environ["LOCAL_WORLD_SIZE"])
        trainer = lightning.Trainer(
            strategy=strategy,
            accelerator=device.type,
            devices=ranks_a_host,
            num_nodes=2 // ranks_a_host,
            max_epochs=1,
            limit_val_batches=0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[ModelCheckpoint(folder, "{step}", **saving)],
        )
        trainer.fit(learner, torch.utils.data.DataLoader(examples(56), 2))
        return learner

    act_as_if_under_torchrun()
    actual = fit(BucketlineStrategy(), Learner(), save_top_k=0)
    expected = fit("ddp", Learner(), save_top_k=0)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert actual.counts[0] == 14

    # The checkpoint's own broadcast would wait for the dead rank, so the strategy is asked.
    class Saving(Learner):
        def on_train_batch_end(self, *_):
            checkpoint = {"weights": [each.detach() for each in self.parameters()]}
            self.trainer.strategy.save_checkpoint(checkpoint, folder / f"{self.global_step}.ckpt")

    _on_rank_1_die_in_step(4, device, (doomed := Saving()).model, folder / "3.ckpt")
    with pytest.raises(bucketline.PeerError, match="rank 1"):
        fit(BucketlineStrategy(), doomed, save_top_k=0)
    assert sorted(file.name for file in folder.glob("*.ckpt")) == ["1.ckpt", "2.ckpt", "3.ckpt"]


def _transformers(folder, device):
    from transformers import Trainer, TrainingArguments

    from bucketline.integrations.transformers import attach

    def train(model, with_hook, save_steps=1000):
        arguments = TrainingArguments(
            folder / str(save_steps),
            max_steps=14,
            save_steps=save_steps,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            use_cpu=device.type == "cpu",
            disable_tqdm=True,
            # On a GPU, DDP's own all-reduce for that would meet the dead rank before we raise.
            ddp_find_unused_parameters=not _streams.is_gpu(device),
        )
        trainer = Trainer(model, arguments, train_dataset=examples(56))
        state = attach(trainer) if with_hook else None
        trainer.train()
        assert state is None or state.report().steps == 14
        return model.state_dict()

    act_as_if_under_torchrun()
    torch.testing.assert_close(train(Regression(), True), train(Regression(), False))

    _on_rank_1_die_in_step(4, device, doomed := Regression(), folder / "2" / "checkpoint-2")
    with pytest.raises(bucketline.PeerError, match="rank 1"):
        train(doomed, True, save_steps=2)
    assert [each.name for each in (folder / "2").glob("checkpoint-*")] == ["checkpoint-2"]


@each_device_or_stand_in
@pytest.mark.parametrize(
    "body",
    [
        pytest.param(_lightning, marks=needs_packages("lightning")),
        pytest.param(_transformers, marks=needs_packages("transformers", "accelerate")),
    ],
)
def test_trains_like_ddp_and_saves_no_spoilt_step(kind, body, tmp_path):
    run_on(kind, 2, functools.partial(body, tmp_path), gpu_backend="nccl", victims=[1])
