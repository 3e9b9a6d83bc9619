"""Trains the language model of train_lm.py under Lightning.

python examples/train_lightning.py
"""

import argparse

import lightning
import torch
from train_lm import LanguageModel, Text, positive

import bucketline
from bucketline.integrations.lightning import BucketlineStrategy


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = LanguageModel(width=128, layers=2)

    def training_step(self, windows: torch.Tensor) -> torch.Tensor:
        loss = self.model(windows)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def train_dataloader(self) -> object:
        return Text(None, torch.device("cpu")).batches(8, seed=self.global_rank)

    def on_train_end(self) -> None:
        self.print(bucketline.state_of(self).report())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=200)
    trainer = lightning.Trainer(
        strategy=BucketlineStrategy(),
        devices=torch.cuda.device_count() or 2,
        max_steps=parser.parse_args().steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Learner())
