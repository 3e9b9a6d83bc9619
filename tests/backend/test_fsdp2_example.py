import re

from manual import ROOT
from ranks import run_python


def test_the_example_learns():
    done = run_python(ROOT / "examples" / "train_fsdp2.py", "--steps=6", under_torchrun=True)
    assert done.returncode == 0, done.stderr
    first, *_, held_out = map(float, re.findall(r"loss (\d+\.\d+)", done.stdout))
    assert held_out < first - 0.5
