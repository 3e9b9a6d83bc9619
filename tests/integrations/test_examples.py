"""The frameworks' examples, launched as their docstrings say."""

import re

import transformers

from manual import ROOT
from prerequisites import needs_packages
from ranks import run_python

pytestmark = needs_packages("lightning", "transformers", "accelerate")


def run_example(name, folder, *arguments, under_torchrun=True):
    script = ROOT / "examples" / name
    done = run_python(script, "--steps=13", *arguments, under_torchrun=under_torchrun, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Bucketline after 13 steps\n.*auto.*\n.* ms predicted", done.stdout)


def test_lightning(tmp_path):
    run_example("train_lightning.py", tmp_path, under_torchrun=False)


def test_accelerate(tmp_path):
    run_example("train_accelerate.py", tmp_path)


def test_transformers(tmp_path):
    """A tiny GPT-2 stands in for the example's default, so that nothing is downloaded."""
    letters = {chr(code): code for code in range(128)}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": 130, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained(tmp_path / "tiny")
    run_example("finetune_transformers.py", tmp_path, "--model=tiny")
