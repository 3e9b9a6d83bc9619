"""Runs the native test programs that `make test-all` has built."""

import os
import subprocess
from pathlib import Path

import pytest

from prerequisites import needs

BUILD = Path(__file__).parents[2] / "build"
PLAIN = Path(os.environ.get("BUCKETLINE_BUILD_DIR", BUILD / "dev"))

pytestmark = needs((BUILD / "thread").is_dir(), "the builds of `make test-all`")


def _run(folder, name, *launcher):
    program = folder / "tests" / "native" / f"{name}_test"
    assert program.exists(), f"{program} is missing; run `make test-all`"
    done = subprocess.run([*launcher, program], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["judge", "kernels", "lossless", "parsers", "schedule", "stress"])
def test_native(name):
    _run(PLAIN, name)


@pytest.mark.parametrize(
    ("sanitizer", "name"),
    [("thread", "stress"), ("address", "stress"), ("address", "parsers"), ("address", "lossless")],
)
def test_under_sanitizer(sanitizer, name):
    # Older sanitizer runtimes cannot start under newer kernels' wider address randomisation.
    unrandomised = ["setarch", "--addr-no-randomize"]
    is_allowed = subprocess.run([*unrandomised, "true"], capture_output=True).returncode == 0
    _run(BUILD / sanitizer, name, *(unrandomised if is_allowed else []))
