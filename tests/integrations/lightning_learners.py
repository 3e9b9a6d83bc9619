"""Lightning modules, in a file of their own so that a spawned rank can import them."""

import lightning
import torch

import bucketline
from bucketline.integrations.lightning import BucketlineStrategy
from integrations.frameworks import Regression


class Learner(lightning.LightningModule):
    """It keeps the hook's counts in a buffer, which a spawned rank hands back with the weights."""

    def __init__(self):
        super().__init__()
        self.model = Regression()
        self.register_buffer("steps_and_collectives", torch.zeros(2, dtype=torch.int64))

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def on_train_end(self):
        if isinstance(self.trainer.strategy, BucketlineStrategy):
            report = bucketline.state_of(self).report()
            self.steps_and_collectives[:] = torch.tensor(
                [report.steps, report.collectives_per_step]
            )

    @property
    def counts(self):
        return tuple(self.steps_and_collectives.tolist())


class Counting(Learner):
    """Its forward pass changes a buffer, as a batch norm does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("batches", torch.zeros(()))

    def training_step(self, batch):
        self.batches += 1
        return super().training_step(batch)


class ByHand(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.model(**batch)["loss"])
        self.optimizers().step()


class Failing(Learner):
    def training_step(self, batch):
        if self.global_step == 2:
            self.trainer.strategy.barrier()  # or the failure could reach rank 0 in the step before
        if self.global_step == 2 and self.global_rank == 1:
            raise LookupError("a bad batch")
        return super().training_step(batch)
