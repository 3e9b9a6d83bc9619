"""Runs the real executor and the real kernel source on the stand-in for CUDA and NCCL."""

import re
import subprocess
from pathlib import Path

import pytest

from cuda_build import PROGRAMS, built, needs_nvcc

pytestmark = needs_nvcc

EXECUTOR_CASES = [
    case
    for source in sorted(Path(__file__).parent.glob("*_test.cpp"))
    for case in re.findall(r'TEST_CASE\("(.+)"\)', source.read_text())
]


def _run(name, *arguments):
    command = [built(PROGRAMS, name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels():
    _run("kernel_test_on_stand_in")


@pytest.mark.parametrize("case", EXECUTOR_CASES)
def test_executor(case):
    assert re.search(r"test cases: +1 \| +1 passed", _run("executor_test", f"--test-case={case}"))
