"""The machinery of `make gpu-check`, on the CPU and the stand-in, so that it works when needed."""

import contextlib
import io
import json
import re
import sys

import check_report
import check_transports
import pytest
import torch
import torch.distributed as dist
import transport_bench
from check import bench_steps, chosen, example_step, shared_pytest_steps
from check_runner import Step, run_steps

from cuda_build import PROGRAMS, needs_nvcc
from python_on_stand_in import share_a_gpu
from ranks import run_ranks


def _run(steps, folder, seconds=120):
    return run_steps(steps, "No GPU", folder / "report.md", seconds), (
        folder / "report.md"
    ).read_text()


def _python(name, code, seconds=30, **options):
    return Step(name, seconds, [sys.executable, "-c", code], **options)


def test_reports_every_way_to_fail_and_goes_on(tmp_path):
    steps = [
        _python("crashes", "raise SystemExit('the reason')"),
        _python("hangs", "import time; time.sleep(60)", seconds=1),
        Step("is missing", 1, [tmp_path / "nothing"]),
        _python("babbles", "print('words')", render=check_report.kernels),
        _python("works", "print('all is well')"),
        _python("build", "raise SystemExit(3)", is_needed=True),
        _python("depends on it", ""),
    ]
    passed, report = _run(steps, tmp_path)
    assert not passed
    for words in (
        "| crashes | exit status 1 |",
        "the reason",
        "| hangs | stopped after 1 s |",
        "| is missing | [Errno 2]",
        "| babbles | bad output",
        "| works | passed |",
        "| depends on it | not run: build failed |",
    ):
        assert words in report


def test_ends_in_time(tmp_path):
    steps = [_python("slow", "import time; time.sleep(60)"), _python("late", "")]
    passed, report = _run(steps, tmp_path, seconds=1.4)
    assert not passed
    assert "| late | not run: no time was left |" in report


def test_a_hang_gives_each_ranks_stack_and_nccls_warnings(tmp_path):
    code = """
import os, subprocess, sys, time
if os.environ["RANK"] == "0":
    print("NCCL WARN the first sign", *range(1000), sep="\\n")
    subprocess.run([sys.executable, "-c", "import time\\ndef child(): time.sleep(60)\\nchild()"])
def stuck():
    time.sleep(60)
stuck()
"""
    _, report = _run([_python("hangs", code, seconds=3, ranks=2)], tmp_path)
    before, child, parent, other = report.split(check_report.STACKS_OF)
    assert "NCCL WARN the first sign" in before and "\n500\n" not in before
    assert child.startswith(" rank 0") and "in child" in child
    assert parent.startswith(" rank 0") and "in run" in parent
    assert other.startswith(" rank 1") and "in stuck" in other


def test_steps_that_share_the_gpu_do_not_wait_for_each_other(tmp_path):
    waits = f"import os, time\nwhile not os.path.exists('{tmp_path}/sign'): time.sleep(0.01)"
    steps = [
        _python("waits", waits, shares_the_gpu=True),
        _python("signs", f"open('{tmp_path}/sign', 'w')", shares_the_gpu=True),
    ]
    assert _run(steps, tmp_path)[0]


def test_chosen_steps_come_with_the_build():
    steps = [_python(name, "", is_needed=name == "build") for name in ("build", "a-1", "a-2", "b")]
    assert [step.name for step in chosen(steps, ["a-*"])] == ["build", "a-1", "a-2"]
    with pytest.raises(ValueError, match="no step is called 'c'; there are build, a-1"):
        chosen(steps, ["b", "c"])


def test_the_device_tests_are_found():
    names = {step.name for step in shared_pytest_steps()}
    assert {"collectives", "training"} < names and names.isdisjoint({"memory", "peers"})


@pytest.mark.parametrize(
    ("shared", "verdicts"),
    [
        (True, ["4.00 | 3.0 | met", "0.75 | 0.8 | MISSED", "4.00 | 3.0 | met", "1.50 | 0.8 | met"]),
        (False, ["1.00 | 0.9 | met", "0.25 | 0.8 | MISSED", "0.38 | 0.8 | MISSED"]),
    ],
)
def test_the_transports_are_held_to_their_targets(shared, verdicts):
    size = 16 << 20
    lines = [{"ranks": 4, "shared": shared, "pinned_rate": 2 * size, "peer_rate": size}] + [
        {"way": way, "collective": collective, "size": each, "seconds": seconds}
        for way, seconds in {"device slots": 1, "host slots": 2, "Gloo": 4}.items()
        for collective in ("broadcast", "all_reduce")
        for each in (size // 2, size)
    ]
    section = check_transports.render("\n".join(["NCCL version", *map(json.dumps, lines)]))
    assert re.findall(r"\| ([\d.]+ \| [\d.]+ \| (?:met|MISSED))", section) == verdicts
    assert ("share one GPU" in section) == shared


def _measure_transports():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        transport_bench.run(torch.device("cpu"), [1 << 12, 1 << 14])
    if dist.get_rank() == 0:
        section = check_transports.render(printed.getvalue())
        assert "No device slots. Device slots failed" in section
        assert "| GB/s of the tensor | host slots | Gloo |" in section
        assert section.count("% |") == 2


@needs_nvcc
def test_transport_benchmark():
    run_ranks(2, share_a_gpu, _measure_transports)


def test_the_example_must_reach_stock_ddps_loss(tmp_path):
    small = ["--steps", "3", "--width", "8", "--layers", "1", "--gpu-transport", "peer"]
    small += ["--overlap-forward"]
    passed, report = _run([example_step("example", *small, hides_sharing=False)], tmp_path)
    assert passed, report
    with pytest.raises(ValueError, match="the loss is nan"):
        check_report.example(re.sub(r"(?m)^(Bucketline +\S+ ms +)\S+$", r"\1nan", report))


def test_collective_benchmark(tmp_path):
    steps = bench_steps("cpu", 2, ["-b", "4K", "-e", "4K"], shared=True)
    passed, report = _run(steps[:1], tmp_path)
    assert passed, report
    assert "say nothing of speed" in report
    assert re.search(r"\| 4096 \| 0 (\| [\d.]+ ){4}\| (met|MISSED) \|", report)


@needs_nvcc
def test_kernel_benchmark(tmp_path):
    step = Step("rates", 60, [PROGRAMS / "kernel_bench_on_stand_in", "16384"], check_report.kernels)
    passed, report = _run([step], tmp_path)
    assert passed, report
    assert len(re.findall(r"\| \d+% \| (?:met|MISSED) \|", report)) == 26
