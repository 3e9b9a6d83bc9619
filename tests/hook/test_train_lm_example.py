"""examples/train_lm.py, launched as a user would."""

import re
from pathlib import Path

from bucketline import _planning
from ranks import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_lm.py"
SMALL = ["--steps", "30", "--width", "32", "--layers", "1", "--trigrams", "512", "--lr", "0.01"]


def test_both_ways_learn_the_same(tmp_path):
    profile = tmp_path / "profile.json"
    run = run_python(EXAMPLE, "--compare", *SMALL, "--save-profile", profile, under_torchrun=True)
    assert run.returncode == 0, run.stderr
    rows = re.findall(r"^(stock DDP|Bucketline) +[\d.]+ ms +([\d.]+)$", run.stdout, re.MULTILINE)
    (_, stock), (_, ours) = rows
    # Guessing among 256 bytes gives 5.5.
    assert float(ours) < 4 and abs(float(ours) - float(stock)) < 0.01
    assert "step 30/30" in run.stdout and "\r" not in run.stdout
    assert _planning.load_profile(profile).workload.model == "LanguageModel"
