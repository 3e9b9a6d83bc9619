"""Two small models that learn from real data, with hyperparameters that suit exact training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from examples.train_lm import LanguageModel, Text, make_optimizer


@dataclass
class Learner:
    model: nn.Module
    steps: int
    optimizer: torch.optim.Optimizer
    schedule: torch.optim.lr_scheduler.LRScheduler
    training_loss: Callable[[nn.Module], torch.Tensor]  # of this rank's next batch
    held_out_loss: Callable[[], torch.Tensor]


def _own_seed(seed: int) -> int:
    return 1000 * seed + dist.get_rank()


def language_model(seed: int, steps: int = 500, rate: float = 3e-3) -> Learner:
    """The example's transformer, made small, with AdamW."""
    torch.manual_seed(seed)
    model, text = LanguageModel(width=64, layers=2), Text(None, torch.device("cpu"))
    batches = text.batches(16 // dist.get_world_size(), _own_seed(seed))
    return Learner(
        model,
        steps,
        *make_optimizer(model, steps, rate),
        training_loss=lambda ddp: ddp(next(batches)),
        held_out_loss=lambda: model(text.held_out),
    )


def digits(seed: int, steps: int = 300) -> Learner:
    """A CNN on scikit-learn's 1,797 images of digits, a third held out, with momentum SGD."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    labels = torch.tensor(data.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order[:600], order[600:]

    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)

    def batches() -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(_own_seed(seed))
        shape = (64 // dist.get_world_size(),)
        while True:
            yield training[torch.randint(len(training), shape, generator=generator)]

    def training_loss(ddp: nn.Module) -> torch.Tensor:
        chosen = next(stream)
        return functional.cross_entropy(ddp(images[chosen]), labels[chosen])

    def held_out_loss() -> torch.Tensor:
        return functional.cross_entropy(model(images[held_out]), labels[held_out])

    stream = batches()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return Learner(model, steps, optimizer, schedule, training_loss, held_out_loss)


def predict_weights(learner: Learner) -> None:
    """Takes each gradient where the weights will be if the last update repeats itself.

    The model holds those predicted weights between steps, and its true ones after the last.
    """
    weights = [parameter.detach() for parameter in learner.model.parameters()]
    true = [each.clone() for each in weights]

    def go_back(*_: object) -> None:
        for weight, kept in zip(weights, true, strict=True):
            weight.copy_(kept)

    def look_ahead(*_: object) -> None:
        is_last_step = learner.schedule.last_epoch + 1 == learner.steps
        for weight, kept in zip(weights, true, strict=True):
            update = weight - kept
            kept.copy_(weight)
            weight.add_(update, alpha=0 if is_last_step else 1)

    learner.optimizer.register_step_pre_hook(go_back)
    learner.optimizer.register_step_post_hook(look_ahead)
