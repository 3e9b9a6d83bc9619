"""Three models that learn from real data, with hyperparameters that suit exact training.

Each has two sets of data that it does not train on. Choose settings by the validation set, and
report the loss on the held-out set.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from bench.workloads import tweets
from bench.workloads.pretrained import MINILM
from examples.train_lm import LanguageModel, Text, make_optimizer

Split = Literal["validation", "held-out"]


@dataclass
class Learner:
    model: nn.Module
    steps: int
    optimizer: torch.optim.Optimizer
    schedule: torch.optim.lr_scheduler.LRScheduler
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]  # of a module on a batch
    batches: Iterator[torch.Tensor]  # this rank's
    splits: dict[Split, torch.Tensor]
    max_norm: float | None = None

    def step(self, wrapped: nn.Module) -> None:
        self.optimizer.zero_grad()
        self.loss(wrapped, next(self.batches)).backward()
        if self.max_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def evaluate(self, split: Split) -> float:
        """The loss of the weights as they stand. Each rank takes a share of the data."""
        data = self.splits[split]
        share = data[dist.get_rank() :: dist.get_world_size()]
        total = self.loss(self.model.eval(), share) * len(share)
        self.model.train()
        dist.all_reduce(total)
        return total.item() / len(data)


def language_model(seed: int, steps: int = 500) -> Learner:
    """The example's transformer, made small, with AdamW."""
    torch.manual_seed(seed)
    model, text = LanguageModel(width=64, layers=2), Text(None, torch.device("cpu"))
    validation, held_out = text.unseen[::2].long().chunk(2)
    return Learner(
        model,
        steps,
        *make_optimizer(model, steps, rate=3e-3),
        loss=lambda module, windows: module(windows),
        batches=text.batches(16 // dist.get_world_size(), _own_seed(seed)),
        splits={"validation": validation, "held-out": held_out},
    )


def digits(seed: int, steps: int = 300) -> Learner:
    """A CNN on scikit-learn's 1,797 images of digits, with momentum SGD."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    labels = torch.tensor(data.target)
    training, splits = _split(len(labels), held_out=600, validation=300)

    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    return Learner(
        model,
        steps,
        optimizer,
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        loss=lambda module, rows: functional.cross_entropy(module(images[rows]), labels[rows]),
        batches=_batches(training, 64, seed),
        splits=splits,
    )


def sentiment(seed: int, steps: int = 100) -> Learner:
    """All of MiniLM, fine-tuned with AdamW and clipping to tell positive tweets from negative.

    Call `tweets.download()` first.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = MINILM.download()
    rated = {text: rating for text, rating in tweets.ratings().items() if abs(rating) >= 0.5}
    labels = (torch.tensor([*rated.values()]) > 0).long()
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(
        [*rated], max_length=20, truncation=True, padding=True, return_tensors="pt"
    )
    training, splits = _split(len(labels), held_out=800, validation=400)

    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=2)
    # Tokens that no text has cannot change the loss, and their rows are 40% of the weights.
    vocabulary, tokens = encoded.input_ids.unique(return_inverse=True)
    kept = model.get_input_embeddings().weight.detach()[vocabulary]
    model.set_input_embeddings(nn.Embedding.from_pretrained(kept, freeze=False, padding_idx=0))
    torch.manual_seed(_own_seed(seed))  # for dropout

    def loss(module: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return module(tokens[rows], encoded.attention_mask[rows], labels=labels[rows]).loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return Learner(
        model.train(),
        steps,
        optimizer,
        transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps),
        loss,
        _batches(training, 16, seed),
        splits,
        max_norm=1.0,
    )


def _own_seed(seed: int) -> int:
    return 1000 * seed + dist.get_rank()


def _split(
    count: int, held_out: int, validation: int
) -> tuple[torch.Tensor, dict[Split, torch.Tensor]]:
    """The rows to train on and the others, which are the same for every seed."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    first, second, training = order.tensor_split([held_out, held_out + validation])
    return training, {"held-out": first, "validation": second}


def _batches(rows: torch.Tensor, global_size: int, seed: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(_own_seed(seed))
    shape = (global_size // dist.get_world_size(),)
    while True:
        yield rows[torch.randint(len(rows), shape, generator=generator)]
