"""`bucketline bench` and `bucketline info`, as a user runs them."""

import importlib.metadata
import json
import os
import pty
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from bucketline._cli import main, make_parser
from bucketline._cli.bench_setup import plan_sweep
from bucketline._microbenchmark.case import Buffers, Case
from bucketline._microbenchmark.sweep import Sweep, measure
from bucketline._options import OPS
from cli.command import run_command
from ranks import run_python, run_ranks

SAMPLES = Path(__file__).parents[1] / "samples"


def _run(arguments, **options):
    return run_command(arguments.split(), **options)


def _run_in_a_new_python(arguments, **options):
    return run_python("-m", "bucketline", *arguments.split(), **options)


def test_the_table_has_the_columns_of_nccl_tests():
    done = _run(
        "bench reduce --ranks 3 -b 1K -e 16KiB -f 4 -n 2 -w 0 -d half -o max -r 2 --compare"
    )
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    lines = done.stdout.splitlines()
    figures = ["time", "algbw", "busbw", "#wrong"]
    assert lines[2].split() == [
        "#",
        "size",
        "count",
        "type",
        "redop",
        "root",
        *2 * figures,
        "speed-up",
    ]
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 2), "float16", "max", "2"] for size in (1024, 4096, 16384)
    ]
    assert all(row[8] == row[12] == "0" and float(row[5]) > 0 for row in rows)


def test_bench_joins_a_torchrun_job():
    done = _run_in_a_new_python(
        "bench all_gather -b 4K -e 4K -g 1 -n 3 --lanes 2 --transport tcp --json",
        under_torchrun=True,
    )
    report = json.loads(done.stdout)
    assert (report["collective"], report["ranks"], report["lanes"]) == ("all_gather", 2, 2)
    (row,) = report["results"]
    assert (row["size"], row["count"], row["type"], row["wrong"]) == (4096, 1024, "float32", 0)
    assert row["count_per_rank"] == 512
    assert row["algbw"] == pytest.approx(4096 / row["time_us"] / 1e3)
    assert row["busbw"] == pytest.approx(row["algbw"] / 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "broadcast -b 1K -e 3K -i 1K -g 1 -t 1 -r all -m 1 -a 3 -p 0 -z 1 -G 0 -c 1",
            [(size, size // 4, root) for root in (0, 1) for size in (1024, 2048, 3072)],
        ),
        ("reduce_scatter -b 48 -e 192 -i 1 -f 4 -g 3", [(48, 4, -1), (192, 16, -1)]),
        ("all_gather -b 64 -e 64 --ranks 2 -t 2 -r all", [(64, 4, -1)]),
        ("scatter -b 64 -e 64 -r all --compare", [(64, 8, 0), (64, 8, 1)]),
        ("sendrecv -b 64 -e 64 -g 3 --lanes 2 --compare", [(64, 16, -1)]),
    ],
)
def test_command_lines_of_nccl_tests_give_its_sizes_counts_and_roots(arguments, expected):
    done = _run(f"bench {arguments} -n 1")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [(int(row[0]), int(row[1]), int(row[4])) for row in rows] == expected


def test_under_torchrun_a_process_cannot_be_several_ranks(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    assert main(["bench", "all_reduce", "-g", "8"]) == 2
    assert "--nproc-per-node" in capsys.readouterr().err


def _sweep_everything():
    dtypes = ("float16", "bfloat16", "float64", "int8", "uint8", "int64")
    ops = ("sum", "avg", "min", "max", "prod")
    rows = []
    for collective, own_ops, root, compression in [
        ("all_reduce", ops, None, None),
        ("all_reduce", ("sum", "avg"), None, "int8"),
        ("all_reduce", ("avg",), None, "int4"),
        ("reduce", ops, 1, None),
        ("reduce_scatter", ops, None, None),
        ("broadcast", (None,), 2, None),
        ("all_gather", (None,), None, None),
        ("barrier", (None,), None, None),
        ("reduce", ("band", "bor", "bxor"), 0, None),
        ("gather", (None,), 1, None),
        ("scatter", (None,), 2, None),
        ("all_to_all", (None,), None, None),
        ("sendrecv", (None,), None, None),
    ]:
        sizes = [0] if collective == "barrier" else [0, 8, 30_000]
        settings = (1, 0, True, "auto", compression, 1, "auto", "cpu", False)
        rows += measure(
            Sweep(collective, sizes, dtypes, own_ops, root, *settings),
            dist.group.WORLD,
            lambda *_: None,
        )
    return rows


def test_every_collective_dtype_and_op_is_predictable():
    rows = run_ranks(3, _sweep_everything)[0]
    assert len(rows) > 250
    assert [row for row in rows if row["wrong"] != 0] == []


@pytest.mark.parametrize(
    ("collective", "op"),
    [
        *(("all_reduce", op) for op in OPS),
        *((name, None) for name in ("gather", "scatter", "all_to_all", "sendrecv")),
    ],
)
def test_a_collective_that_did_nothing_is_counted_wrong(collective, op):
    case = Case(collective, 6000, torch.float32, op, 1, None, rank=1, world_size=3)
    assert Buffers(case, torch.device("cpu")).count_wrong() > 1000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("bench allreduce", "invalid choice"),
        ("bench all_reduce --algoritm ring", "unrecognized arguments"),
        ("bench all_reduce -b lots", "not a size"),
        ("bench all_reduce -f 1", "a whole number from 2"),
        ("bench all_reduce -b 2M -e 1M", "more than -e"),
        ("bench all_reduce -b 100000G", "needs 400,000.0 GiB on 2 ranks, and this host has"),
        ("bench all_reduce --ranks 100000", "a whole number from 1 to 256"),
        ("bench all_reduce -g 100 -t 3", "make 300 ranks"),
        ("bench all_reduce -i 0", "more than 100,000 sizes"),
        ("bench all_reduce -i 8", "more than 100,000 sizes"),
        ("bench all_reduce -G 5", "can only be 0, since"),
        ("bench all_reduce -z 1 --device cuda", "for the CPU only"),
        ("bench reduce -r some", "a whole number from 0"),
        ("bench broadcast --compression int8", "all_reduce only"),
        ("bench all_to_all --algorithm ring", "no choice of --algorithm"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words, capsys):
    try:
        status = main(arguments.split())
    except SystemExit as exit:
        status = exit.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2
    assert words in line


def test_a_mistake_that_only_the_ranks_can_see_gets_one_line():
    done = _run("bench broadcast -r 2")
    assert done.returncode == 2
    assert done.stderr.splitlines() == ["bucketline: root must be from 0 to 1; got 2"]


@pytest.mark.parametrize(
    ("arguments", "as_job", "words"),
    [
        ("bench all_reduce -e 16 -n 1", False, "measuring 16 B (2 of 2)"),
        (f"simulate {SAMPLES}/layers.csv --ranks 2,8", False, "other options"),
        ("info", True, "measuring link 2 of 2"),
    ],
    ids=("bench", "simulate", "info"),
)
def test_progress_goes_to_a_terminal_and_is_wiped(arguments, as_job, words):
    screen, terminal = pty.openpty()
    done = _run(f"{arguments} --json", as_job=as_job, stderr=os.ttyname(terminal))
    os.set_blocking(screen, False)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert shown.startswith("\r") and shown.endswith(f"{words}\x1b[K\r\x1b[K")
    assert json.loads(done.stdout)


def test_a_reader_that_leaves_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    done = _run_in_a_new_python("bench all_reduce", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


def test_info_describes_the_build(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["version"] == bucketline.__version__ == importlib.metadata.version("bucketline")
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = "avx512" if "avx512vl" in flags else "avx2" if "avx2" in flags else "portable"
    assert facts["instruction_set"] == expected
    assert {"cuda_built", "cuda_architectures", "nccl_version"} <= set(facts)


def test_info_under_torchrun_checks_the_links():
    facts = json.loads(_run("info --json", as_job=True).stdout)
    assert [rank["transports"] for rank in facts["ranks"]] == [["shm"], ["shm"]]
    assert [(link["from"], link["to"]) for link in facts["links"]] == [(0, 1), (1, 0)]
    assert all(link["latency_us"] > 0 and link["gbit"] > 0 for link in facts["links"])


def test_bytes_travel_as_they_are_unless_lossless_is_given():
    assert not plan_sweep(make_parser().parse_args(["bench", "all_reduce"])).lossless
    done = _run("bench all_reduce --transport tcp --lossless -b 64K -e 64K -n 2 --json")
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert (printed["lossless"], printed["results"][0]["wrong"]) == (True, 0)
