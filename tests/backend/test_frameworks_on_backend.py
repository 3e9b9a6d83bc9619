"""Lightning and the Transformers Trainer, with no other part of Bucketline than the backend."""

import os

import pytest
import torch
import torch.distributed as dist
from backend_training import WIDTH, gathered, network
from beside_gloo import Comparison

from ranks import run_python

pytestmark = pytest.mark.slow

LIGHTNING_SCRIPT = """
import sys, lightning, torch
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.strategies import DDPStrategy

class Model(BoringModel):
    def on_train_end(self):
        self.print(torch.distributed.group.WORLD.name(), self.layer.weight.tolist())

torch.manual_seed(0)
lightning.Trainer(
    strategy=DDPStrategy(process_group_backend=sys.argv[1]), accelerator="cpu", devices=2,
    max_steps=5, logger=False, enable_progress_bar=False, enable_model_summary=False,
).fit(Model())
"""


def test_lightning_starts_the_backend_by_its_name(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "fit.py").write_text(LIGHTNING_SCRIPT)
    weights = []
    for backend in ("bucketline", "gloo"):
        done = run_python("fit.py", backend, under_torchrun=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        weights.append(done.stdout.split(f"{backend} [[")[1])
    assert weights[0] == weights[1]


class Autoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def _train_with_transformers(folder):
    from transformers import Trainer, TrainingArguments

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    rows = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(1))
    examples = [{"x": row, "labels": row} for row in rows]
    arguments = TrainingArguments(
        folder / dist.get_backend(), max_steps=6, save_steps=3, learning_rate=0.01, use_cpu=True
    )
    trainer = Trainer(Autoencoder(), arguments, train_dataset=examples, eval_dataset=examples)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return [gathered(trainer.model), trainer.evaluate()["eval_loss"]]


def test_the_transformers_trainer_takes_the_group_that_exists(tmp_path):
    pytest.importorskip("transformers")
    Comparison(2, {"trainer": _train_with_transformers}, tmp_path).check("trainer", rtol=0, atol=0)
