"""The machinery of `make gpu-check`, on the CPU and the stand-in, so that it works when needed."""

import contextlib
import io
import json
import re
import sys
import time
from pathlib import Path

import check_needs
import check_progress
import check_report
import check_tcp
import check_transports
import pytest
import torch
import torch.distributed as dist
import transport_bench
from check import Steps, chosen
from check_needs import lack_of
from check_progress import Progress
from check_runner import Runner, Step

from cuda_build import PROGRAMS, needs_nvcc
from prerequisites import needs_packages
from python_on_stand_in import share_a_gpu
from ranks import run_ranks


def _run(steps, folder, seconds=900, machine="No GPU"):
    progress, report = Progress(machine, [folder], [folder]), folder / "report.md"
    runner = Runner(steps, progress, machine, report, time.monotonic() + seconds, gpus=0)
    for step in runner.unfinished(steps):
        runner.run(step)
    return runner.write_report(), report.read_text()


def _python(name, code, seconds=30, **options):
    return Step(name, seconds, [sys.executable, "-c", code], **options)


def test_reports_every_way_to_fail_and_goes_on(tmp_path):
    steps = [
        _python("crashes", "raise SystemExit('the reason')"),
        _python("hangs", "import time; time.sleep(60)", seconds=1),
        Step("is missing", 1, [tmp_path / "nothing"]),
        _python("babbles", "print('words')", render=check_report.kernels),
        _python("works", "print('all is well')"),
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
    ):
        assert words in report


def test_a_step_that_lacks_something_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setitem(check_needs._LOWEST, "numpy", "99")
    monkeypatch.setenv("PATH", str(tmp_path))
    needs = {"a": ("no-such-package",), "b": ("numpy",), "c": ("compute-sanitizer",)}
    steps = [_python(name, "raise SystemExit(1)", needs=each) for name, each in needs.items()]
    passed, report = _run(steps, tmp_path)
    assert passed and not lack_of("msgspec")
    assert "| a | skipped: no-such-package is not installed |" in report
    assert re.search(r"\| b \| skipped: numpy \S+ is older than 99 \|", report)
    assert "| c | skipped: compute-sanitizer is not on PATH |" in report


def test_a_second_call_goes_on_where_the_first_stopped(tmp_path):
    log = tmp_path / "log"

    def logging(name, status=0):
        return _python(
            name, f"print('{name}', file=open('{log}', 'a')); raise SystemExit({status})"
        )

    steps = [logging("passes"), logging("fails", 1), logging("slow"), logging("late")]
    _run(steps[:2], tmp_path)
    slow = _python("slow", "import time; time.sleep(60)")
    _, report = _run([steps[0], slow, steps[3]], tmp_path, seconds=1.4)
    assert "| slow | skipped: this call's time ran out |" in report
    assert "| late | skipped: it has not had its turn |" in report
    _, report = _run(steps, tmp_path)
    assert report.count("| passed |") == 3
    assert log.read_text().split() == ["passes", "fails", "slow", "late", "fails"]

    _, report = _run(steps, tmp_path, seconds=0, machine="as if the source had changed")
    assert "| passes | passed, before the source changed |" in report
    _run(steps, tmp_path, machine="as if the source had changed")
    assert log.read_text().split()[5:] == ["fails", "passes", "slow", "late"]


def test_a_build_goes_along_to_another_machine_until_its_source_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(check_progress, "ROOT", tmp_path)
    source, program, carried = (tmp_path / name for name in ("CMakeLists.txt", "program", "carry"))
    source.write_text("first")
    program.write_text("built")
    program.chmod(0o755)
    Progress("H100", [], [tmp_path / "work", carried]).keep_build([program])
    program.unlink()
    assert not Progress("A100", [carried], [tmp_path / "out"]).restore_build()
    assert Progress("H100", [carried], [tmp_path / "out"]).restore_build()
    assert (program.read_text(), program.stat().st_mode & 0o777) == ("built", 0o755)
    assert Progress("H100", [tmp_path / "out"], [tmp_path / "out"]).restore_build()
    source.write_text("second")
    assert not Progress("H100", [carried], [tmp_path / "out"]).restore_build()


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


def test_steps_are_chosen_by_name():
    steps = [_python(name, "") for name in ("a-1", "a-2", "b")]
    assert [step.name for step in chosen(steps, ["a-*"])] == ["a-1", "a-2"]
    with pytest.raises(ValueError, match="no step is called 'c'; there are a-1, a-2"):
        chosen(steps, ["b", "c"])


def test_training_comes_first_and_no_file_of_tests_is_left_out():
    steps = Steps(gpus=8).by_worth()
    assert [step.name for step in steps[:3]] == ["example", "versus-ddp-8", "versus-ddp-1"]
    commands = " ".join(str(word) for step in steps for word in step.command)
    assert all(file.name in commands for file in Path(__file__).parent.glob("test_device_*.py"))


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


@needs_nvcc
def test_the_example_reaches_stock_ddps_loss_on_the_stand_in(tmp_path):
    passed, report = _run([Steps(gpus=0).example("example")], tmp_path)
    assert passed, report
    with pytest.raises(ValueError, match="the loss is nan"):
        check_report.example(re.sub(r"(?m)^(Bucketline +\S+ ms +)\S+$", r"\1nan", report))


@needs_nvcc
def test_the_race_with_stock_ddp(tmp_path):
    passed, report = _run([Steps(gpus=0).versus_ddp(2)], tmp_path)
    assert passed, report
    assert len(re.findall(r"\| bound by [\w ]+ (\| [\d.]+ ){3}\| (met|MISSED)", report)) == 2
    line = '{"model": "m", "stock": 1, "ours": %s, "losses": [2, %s]}'
    assert "met" in check_report.versus_ddp(line % (1.009, 2))
    assert "MISSED" in check_report.versus_ddp(line % (1.011, 2))
    with pytest.raises(ValueError, match="the loss is 3"):
        check_report.versus_ddp(line % (1, 3))


@needs_nvcc
@needs_packages("transformers")
def test_the_steps_over_tcp(tmp_path):
    passed, report = _run(Steps(gpus=0).over_tcp()[:2], tmp_path)
    assert passed, report
    assert "| a tiny BERT |" in report and "| 65536 | gloo |" in report
    assert "A lost rank was named" in report
    with pytest.raises(ValueError, match="was not named"):
        check_tcp.all_reduce('{"size": 8, "floor": 0, "ours": 1}')


def test_collective_benchmark(tmp_path):
    steps = Steps(gpus=0).benches("cpu", 2, ["-b", "4K", "-e", "4K"])
    passed, report = _run(steps[:1], tmp_path)
    assert passed, report
    assert "say nothing of speed" in report
    assert re.search(r"\| 4096 \| 0 (\| [\d.]+ ){4}\| (met|MISSED) \|", report)


@needs_nvcc
def test_kernel_benchmark(tmp_path):
    step = Step("rates", 60, [PROGRAMS / "kernel_bench_on_stand_in", "16384"], check_report.kernels)
    passed, report = _run([step], tmp_path)
    assert passed, report
    assert len(re.findall(r"\| \d+% \| (?:met|MISSED) \|", report)) == 32
