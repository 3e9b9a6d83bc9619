"""The frameworks' examples, launched as their docstrings say."""

import os
import re
import subprocess
import sys

import pytest

from manual import ROOT

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ON_TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2"]


def run_example(name, launcher, folder, *arguments):
    command = [sys.executable, *launcher, ROOT / "examples" / name, "--steps=13", *arguments]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Bucketline after 13 steps\n.*auto.*\n.* ms predicted", done.stdout)


def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    run_example("train_lightning.py", [], tmp_path)


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    run_example("train_accelerate.py", ON_TWO_RANKS, tmp_path)


def test_transformers(tmp_path):
    """A tiny GPT-2 stands in for the example's default, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    letters = {chr(code): code for code in range(128)}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": 130, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained(tmp_path / "tiny")
    run_example("finetune_transformers.py", ON_TWO_RANKS, tmp_path, "--model=tiny")
