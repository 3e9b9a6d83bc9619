"""Trains 4 steps with the framework that its argument names, and knows nothing of Bucketline."""

import sys

import torch
from frameworks import Regression, examples


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=4, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(examples(16)))


def with_transformers():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", use_cpu=True, max_steps=4, report_to=[])
    Trainer(Regression(), arguments, train_dataset=examples(64)).train()


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Regression()
    loader = torch.utils.data.DataLoader(examples(8))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    accelerator.end_training()


globals()[f"with_{sys.argv[1]}"]()
