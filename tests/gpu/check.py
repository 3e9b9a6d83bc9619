"""`make gpu-check`: builds, tests and measures the GPU path, and writes one report."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pybind11
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests"))

import check_report  # noqa: E402
from on_device import sharing_environment  # noqa: E402

WORK = ROOT / "build" / "gpu-check"
# Leaves time within 8 minutes for starting up and for the report.
SECONDS = 450


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list
    # Turns the standard output into the report's section. Without it, the end of the log is shown.
    render: Callable[[str], str] | None = None
    ranks: int = 0  # copies to start as one job
    is_needed: bool = False  # by all later steps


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


def bench_steps(device, ranks, sizes, shared):
    steps = []
    for options in (["--compare"], ["--algorithm", "ring"], ["--compression", "int8"]):
        command = [sys.executable, "-m", "bucketline", "bench", "all_reduce", "--json"]
        command += ["--device", device, "-n", "10", *sizes, *options]
        render = check_report.shared_collectives if shared else check_report.collectives
        steps.append(Step(f"all_reduce {' '.join(options)}", 45, command, render, ranks))
    return steps


def steps_on_gpu():
    gpus, programs = torch.cuda.device_count(), WORK / "tests" / "cuda"
    capabilities = {"{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(gpus)}
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    kernel_test = programs / "kernel_test_on_gpu"
    sizes = ["-b", "4K", "-e", "1G" if gpus > 1 else "16M", "-f", "8" if gpus > 1 else "64"]
    return [
        *build_steps(sorted(capabilities)),
        Step("info", 30, [sys.executable, "-m", "bucketline", "info"]),
        Step("kernel tests", 30, [kernel_test]),
        Step("kernel rates", 30, [programs / "kernel_bench_on_gpu"], check_report.kernels),
        Step("tests", 240, [sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu"]),
        *bench_steps("cuda", max(gpus, 2), sizes, shared=gpus == 1),
        *(
            Step(tool, 45, [sanitizer, "--tool", tool, "--error-exitcode", "1", kernel_test])
            for tool in ("memcheck", "initcheck", "synccheck")
        ),
    ]


def _rank_environments(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shares = ranks > torch.cuda.device_count()
    return [
        job
        | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        | (sharing_environment(rank) if shares else {})
        for rank in range(ranks)
    ]


def _execute(step, seconds, output, log):
    """Returns what went wrong, or None."""
    deadline, processes = time.monotonic() + seconds, []
    try:
        for extra in _rank_environments(step.ranks) if step.ranks else [{}]:
            processes.append(
                subprocess.Popen(
                    step.command,
                    cwd=ROOT,
                    env=os.environ | extra,
                    stdout=log if processes or step.render is None else output,
                    stderr=log,
                    start_new_session=True,
                )
            )
        statuses = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        return next((f"exit status {status}" for status in statuses if status), None)
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    except OSError as error:
        return str(error)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _run_step(step, seconds):
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("a+", errors="replace") as log,
    ):
        problem = _execute(step, seconds, output, log)
        output.seek(0)
        log.seek(0)
        printed, logged = output.read(), log.read()
    section = check_report.excerpt(printed + logged, lines=200 if problem else 12)
    if step.render is not None and problem is None:
        try:
            section = step.render(printed)
        except (json.JSONDecodeError, KeyError) as error:
            problem = f"unreadable output: {error!r}"
    return check_report.Outcome(step.name, problem, time.monotonic() - start, section)


def run_steps(steps, heading, report, seconds=SECONDS):
    """Returns whether all passed. The report is rewritten after each step."""
    deadline, outcomes, obstacle = time.monotonic() + seconds, [], None
    report.parent.mkdir(parents=True, exist_ok=True)
    for step in steps:
        left = deadline - time.monotonic()
        if obstacle is not None or left < 1:
            problem = f"not run: {obstacle or 'no time was left'}"
            outcomes.append(check_report.Outcome(step.name, problem, 0, ""))
        else:
            outcomes.append(_run_step(step, min(step.seconds, left)))
            if step.is_needed and outcomes[-1].problem:
                obstacle = f"{step.name} failed"
        print(f"{step.name}: {outcomes[-1].problem or 'passed'}", flush=True)
        report.write_text(check_report.document(heading, outcomes))
    return not any(outcome.problem for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=WORK / "report.md")
    report = parser.parse_args().report
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    for name, first in (("PYTHONPATH", ROOT / "python"), ("PATH", Path(sys.executable).parent)):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.getenv(name)]))
    heading = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, {time.strftime('%Y-%m-%d')}"
    )
    passed = run_steps(steps_on_gpu(), heading, report)
    print(f"The report is in {report}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
