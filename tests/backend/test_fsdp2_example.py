import re

from manual import ROOT
from ranks import run_python


def test_the_example_learns():
    forked = ("--start-method=fork", "--run-path")  # so that torch is imported only once
    script = ROOT / "examples" / "train_fsdp2.py"
    done = run_python(*forked, script, "--steps=6", under_torchrun=True, cwd=script.parent)
    assert done.returncode == 0, done.stderr
    first, *_, held_out = map(float, re.findall(r"loss (\d+\.\d+)", done.stdout))
    assert held_out < first - 0.5
