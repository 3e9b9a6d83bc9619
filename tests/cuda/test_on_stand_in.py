"""Runs the real executor and the real kernel source on the stand-in for CUDA and NCCL."""

import re
import subprocess
from pathlib import Path

import pytest

from cuda_build import PROGRAMS, built, needs_nvcc

pytestmark = needs_nvcc

EXECUTOR_CASES = re.findall(r"void (\w+)\(\);", Path(__file__).with_name("cases.h").read_text())


def _run(name, *arguments):
    command = [built(PROGRAMS, name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_kernels():
    _run("kernel_test_on_stand_in")


@pytest.mark.parametrize("case", EXECUTOR_CASES)
def test_executor(case):
    _run("executor_test", case)
