"""Builds, tests and measures the GPU path, and prints one report. `make gpu-check` runs this."""

import argparse
import fnmatch
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pybind11
import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))

import check_report
import check_transports
from check_runner import ROOT, Step, run_steps

WORK = ROOT / "build" / "gpu-check"
PROGRAMS = WORK / "tests" / "cuda"
# Leaves time within 8 minutes for starting up and for the report.
SECONDS = 450
# One fills the GPU's memory. In the other every message would wait for all other processes' turns.
ALONE = ("memory", "peers")


def build_steps(capabilities):
    """Builds with this interpreter's own packages, and installs in place as `make build` does."""
    definitions = {
        "BUCKETLINE_CUDA": "ON",
        "BUCKETLINE_TESTS": "ON",
        "CMAKE_CUDA_ARCHITECTURES": ";".join(capabilities),
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in definitions.items()]
    targets = ["extensions", "kernel_test_on_gpu", "kernel_bench_on_gpu"]
    commands = {
        "configure": ["-S", ROOT, "-B", WORK, "-G", "Ninja", *options],
        "build": ["--build", WORK, "--target", *targets],
        "install": ["--install", WORK, "--prefix", ROOT / "python"],
    }
    return [Step(name, 240, ["cmake", *rest], is_needed=True) for name, rest in commands.items()]


def pytest_step(name, **options):
    file = f"tests/gpu/test_device_{name}.py"
    # Uncaptured, or a hang would take the ranks' output with it.
    flags = ["-m", "gpu", "-v", "--capture=no", "--tb=short", "--no-header", "--durations=3"]
    return Step(name, 150, [sys.executable, "-m", "pytest", *flags, file], **options)


def shared_pytest_steps():
    """Every file but those that need the GPU to themselves."""
    files = sorted(Path(__file__).parent.glob("test_device_*.py"))
    names = [file.stem.removeprefix("test_device_") for file in files]
    return [pytest_step(name, shares_the_gpu=True) for name in names if name not in ALONE]


def example_step(name, *arguments, **options):
    command = [sys.executable, "examples/train_lm.py", "--compare", *arguments]
    return Step(name, 120, command, check_report.example, ranks=2, **options)


def info_step():
    command = [sys.executable, "-m", "bucketline", "info"]
    return Step("info", 60, command, check_report.verbatim, ranks=2, hides_sharing=False)


def transport_step(ranks):
    command = [sys.executable, "tests/gpu/transport_bench.py", "1", "16", "128"]
    return Step(f"transports-{ranks}", 60, command, check_transports.render, ranks)


def sanitizer_step(tool):
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", PROGRAMS / "kernel_test_on_gpu"]
    return Step(tool, 120, command, shares_the_gpu=True)


def bench_steps(device, ranks, sizes, shared):
    variants = {
        "auto": ["--compare"],
        "ring": ["--algorithm", "ring"],
        "int8": ["--compression", "int8"],
    }
    command = [sys.executable, "-m", "bucketline", "bench", "all_reduce", "--json"]
    command += ["--device", device, "-n", "10", *sizes]
    render = check_report.shared_collectives if shared else check_report.collectives
    return [
        Step(f"bench-{name}", 60, [*command, *options], render, ranks, shares_the_gpu=shared)
        for name, options in variants.items()
    ]


def all_steps(gpus):
    capabilities = {"{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(gpus)}
    sizes = ["-b", "4K", "-e", "1G" if gpus > 1 else "16M", "-f", "8" if gpus > 1 else "64"]
    # On one GPU this is `make demo`.
    peers = ["--gpu-transport", "peer"] if gpus > 1 else []
    return [
        *build_steps(sorted(capabilities)),
        Step("kernel-rates", 30, [PROGRAMS / "kernel_bench_on_gpu"], check_report.kernels),
        info_step(),
        *shared_pytest_steps(),
        example_step("example", shares_the_gpu=True),
        Step("kernel-tests", 60, [PROGRAMS / "kernel_test_on_gpu"], shares_the_gpu=True),
        *map(sanitizer_step, ("memcheck", "initcheck", "synccheck")),
        *bench_steps("cuda", max(gpus, 2), sizes, shared=gpus == 1),
        *map(transport_step, sorted({2, 4, max(gpus, 2)})),
        *map(pytest_step, ALONE),
        example_step("example-peer", *peers, hides_sharing=False),
    ]


def chosen(steps, patterns):
    """Those that match a pattern, after those that all need."""
    names = [step.name for step in steps]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"no step is called {pattern!r}; there are {', '.join(names)}")
    wanted = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
    return [step for step in steps if step.is_needed or step.name in wanted]


def describe_machine():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, driver {driver}, "
        f"torch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, "
        f"{os.cpu_count()} cores, {shutil.disk_usage('/dev/shm').total >> 20:,} MiB in /dev/shm, "
        f"{time.strftime('%Y-%m-%d')}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=["*"], help="names, or patterns like 'bench*'")
    parser.add_argument("--report", type=Path, default=WORK / "report.md")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all steps together")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    # Now, and not after a build that would have used up the machine's time.
    for package in ("msgspec", "numpy", "pytest"):
        if importlib.util.find_spec(package) is None:
            parser.error(f"this Python lacks {package}; install it, or put it on PYTHONPATH")
    try:
        steps = chosen(all_steps(torch.cuda.device_count()), arguments.steps)
    except ValueError as error:
        parser.error(str(error))
    for name, first in (("PYTHONPATH", ROOT / "python"), ("PATH", Path(sys.executable).parent)):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.getenv(name)]))
    passed = run_steps(steps, describe_machine(), arguments.report, arguments.seconds)
    print(f"\n{arguments.report.read_text()}\nThe report is also in {arguments.report}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
