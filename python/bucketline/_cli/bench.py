"""Measure a collective over a range of sizes, with the flags and columns of nccl-tests.

examples:
  bucketline bench all_reduce --ranks 2 -b 8 -e 256M -f 4 --compare
  bucketline bench broadcast --ranks 4 --algorithm chain --transport tcp -d half
  torchrun --nnodes 2 --nproc-per-node 4 ... -m bucketline bench all_reduce
"""

import argparse
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from bucketline import _options

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from bucketline._microbenchmark.sweep import Sweep

_COLLECTIVES = ("all_reduce", "broadcast", "reduce", "reduce_scatter", "all_gather", "barrier")
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_FIGURES = "{:>12} {:>8} {:>8} {:>7}"
_CASE = "{:>12} {:>12} {:>9} {:>6} {:>5}"


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmg])i?)?b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 16K or 256M")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {lowest} or more")
        return int(text)

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("collective", type=lambda text: text.replace("-", "_"), choices=_COLLECTIVES)
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="smallest size (default 8)")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="largest size (default 32M)")
    add("-f", "--stepfactor", type=_at_least(2), default=2, metavar="N", help="default 2")
    add("-n", "--iters", type=_at_least(1), metavar="N", help="default: about 0.1 s a size")
    add("-w", "--warmup_iters", type=_at_least(0), default=2, metavar="N", help="default 2")
    add("-d", "--datatype", choices=(*_DTYPES, *_NCCL_DTYPES, "all"), default="float32")
    add("-o", "--op", choices=(*_options.OPS, "all"), default="sum")
    add("-r", "--root", type=_at_least(0), default=0, metavar="RANK", help="default 0")
    add("-c", "--check", type=_at_least(0), default=1, metavar="0|1", help="count wrong results")
    add("--algorithm", choices=_options.ALGORITHMS, default="auto")
    add("--compression", choices=_options.COMPRESSIONS[1:], help="for all_reduce")
    add("--lanes", type=_at_least(1), default=1, metavar="N", help="collectives to run at once")
    add("--transport", choices=_options.TRANSPORTS, default="auto")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--ranks", type=_at_least(1), metavar="N", help="local ranks to start (default 2)")
    add("--compare", action="store_true", help="also measure torch.distributed")


def run(arguments: argparse.Namespace) -> int:
    from bucketline._microbenchmark import job

    main = partial(_run_rank, _plan_sweep(arguments), arguments.json)
    if "RANK" not in os.environ:
        return job.start_local_job(main, arguments.ranks or 2)
    if arguments.ranks is not None:
        raise ValueError("--ranks starts its own ranks; leave it out under torchrun")
    return job.join_job(main)


def _sizes(smallest: int | None, largest: int | None, factor: int) -> list[int]:
    if smallest is None:
        smallest = 8 if largest is None else min(8, largest)
    if largest is None:
        largest = max(smallest, 32 << 20)
    if smallest > largest:
        raise ValueError(f"-b {smallest} is more than -e {largest}")
    sizes = [smallest]
    while (size := max(1, sizes[-1] * factor)) <= largest:
        sizes.append(size)
    return sizes


def _plan_sweep(arguments: argparse.Namespace) -> "Sweep":
    from bucketline._microbenchmark.sweep import Sweep

    collective = arguments.collective
    if arguments.compression is not None and collective != "all_reduce":
        raise ValueError("--compression is for all_reduce only")
    _options.check_compression(arguments.compression, arguments.algorithm)
    all_ops = ("sum", "avg") if arguments.compression else _options.OPS
    ops = all_ops if arguments.op == "all" else (arguments.op,)
    dtype = _NCCL_DTYPES.get(arguments.datatype, arguments.datatype)
    sizes = _sizes(arguments.minbytes, arguments.maxbytes, arguments.stepfactor)
    return Sweep(
        collective=collective,
        sizes=[0] if collective == "barrier" else sizes,
        dtypes=_DTYPES if dtype == "all" else (dtype,),
        ops=ops if "reduce" in collective else (None,),
        root=arguments.root if collective in ("broadcast", "reduce") else None,
        iterations=arguments.iters,
        warmup=arguments.warmup_iters,
        check=arguments.check > 0,
        algorithm=arguments.algorithm,
        compression=arguments.compression,
        lanes=_options.check_integer("--lanes", arguments.lanes, 1, _options.MAX_LANES),
        transport=arguments.transport,
        device=arguments.device,
        compare=arguments.compare,
    )


def _run_rank(sweep: "Sweep", as_json: bool, group: "ProcessGroup") -> int:
    from bucketline._microbenchmark.sweep import measure

    names = ("device", "transport", "algorithm", "compression", "lanes")
    setting = {"collective": sweep.collective, "ranks": group.size()}
    setting |= {name: getattr(sweep, name) for name in names}
    rows: list[dict[str, Any]] = []
    for row in measure(sweep, group):
        if group.rank() == 0 and not as_json:
            if not rows:
                print(_heading(setting, sweep.compare))
            print(_line(row), flush=True)
        rows.append(row)
    if group.rank() == 0 and as_json:
        print(json.dumps({**setting, "results": rows}, indent=2), flush=True)
    return 1 if any(row["wrong"] for row in rows) else 0


def _heading(setting: dict[str, Any], compare: bool) -> str:
    case = _CASE.format("size", "count", "type", "redop", "root")
    figures = _FIGURES.format("time", "algbw", "busbw", "#wrong")
    units = _FIGURES.format("(us)", "(GB/s)", "(GB/s)", "")
    lines = ["  " + "  ".join(f"{name} {value}" for name, value in setting.items())]
    if compare:
        owners = (name.rjust(len(figures)) for name in ("bucketline", "torch.distributed"))
        lines.append(" " * len(case) + "".join(owners))
        figures, units = 2 * figures + "  speed-up", 2 * units
    lines += [case + figures, _CASE.format("(B)", "(elements)", "", "", "") + units]
    return "\n".join(f"#{line[1:]}".rstrip() for line in lines)


def _line(row: dict[str, Any]) -> str:
    root = -1 if row["root"] is None else row["root"]
    line = _CASE.format(row["size"], row["count"], row["type"], row["redop"] or "none", root)
    if "torch" not in row:
        return line + _figures(row)
    speed_up = row["torch"]["time_us"] / row["time_us"]
    return f"{line}{_figures(row)}{_figures(row['torch'])} {speed_up:8.1f}x"


def _figures(row: dict[str, Any]) -> str:
    numbers = (f"{row[name]:.2f}" for name in ("time_us", "algbw", "busbw"))
    return _FIGURES.format(*numbers, "N/A" if row["wrong"] is None else row["wrong"])
