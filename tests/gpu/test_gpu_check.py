"""The machinery of `make gpu-check`, on the CPU and the stand-in, so that it works when needed."""

import re
import sys

import check_report
from check import Step, bench_steps, run_steps

from cuda_build import PROGRAMS, needs_nvcc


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
    assert not run_steps(steps, "No GPU", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for words in (
        "| crashes | exit status 1 |",
        "the reason",
        "| hangs | stopped after 1 s |",
        "| is missing | [Errno 2]",
        "| babbles | unreadable output",
        "| works | passed |",
        "| depends on it | not run: build failed |",
    ):
        assert words in report


def test_ends_in_time(tmp_path):
    steps = [_python("slow", "import time; time.sleep(60)"), _python("late", "")]
    assert not run_steps(steps, "No GPU", tmp_path / "report.md", seconds=1.4)
    assert "| late | not run: no time was left |" in (tmp_path / "report.md").read_text()


def test_collective_benchmark(tmp_path):
    steps = bench_steps("cpu", 2, ["-b", "4K", "-e", "4K"], shared=True)
    passed = run_steps(steps[:1], "No GPU", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert passed, report
    assert "say nothing of speed" in report
    assert re.search(r"\| 4096 \| 0 (\| [\d.]+ ){4}\| (met|MISSED) \|", report)


@needs_nvcc
def test_kernel_benchmark(tmp_path):
    step = Step("rates", 60, [PROGRAMS / "kernel_bench_on_stand_in", "16384"], check_report.kernels)
    assert run_steps([step], "No GPU", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert len(re.findall(r"\| \d+% \| (?:met|MISSED) \|", report)) == 11
