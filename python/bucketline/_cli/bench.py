"""Measure a collective over a range of sizes, with the flags and columns of nccl-tests.

examples:
  bucketline bench all_reduce --ranks 2 -b 8 -e 256M -f 4 --compare
  bucketline bench broadcast --ranks 4 --algorithm chain --transport tcp -d half
  torchrun --nnodes 2 --nproc-per-node 4 ... -m bucketline bench all_reduce
"""

import argparse
import json
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bucketline import _options, _text
from bucketline._catalogue import CATALOGUE
from bucketline._cli import progress, values

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from bucketline._microbenchmark.case import Case
    from bucketline._microbenchmark.sweep import Sweep

# As in nccl-tests, "sendrecv" has each rank send to the next and receive from the one before.
_CALLS = (*(name for name in CATALOGUE.collectives if name not in ("send", "recv")), "sendrecv")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_WITHOUT_ALGORITHMS = ("gather", "scatter", "all_to_all", "sendrecv")
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_MOST_LOCAL_RANKS = 256
_MOST_SIZES = 100_000
# The flags of nccl-tests that can have one value only.
_FIXED = {
    ("-m", "--agg_iters"): ("1", "calls are not aggregated"),
    ("-a", "--average"): ("3", "the time is the slowest rank's"),
    ("-G", "--cudagraph"): ("0", "calls are not captured in graphs"),
}
_COPIES = 2  # a buffer, and the values that it is filled from or checked against
_FIGURES = "{:>12} {:>8} {:>8} {:>7}"
_CASE = "{:>12} {:>12} {:>9} {:>6} {:>5}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_number(*flags: str, lowest: int, highest: int = values.MOST, **more: Any) -> None:
        parser.add_argument(*flags, type=values.whole(lowest, highest), metavar="N", **more)

    def add_choice(*flags: str, choices: Sequence[str], default: str) -> None:
        listed = f"{', '.join(choices)} (default: {default})"
        parser.add_argument(*flags, choices=choices, default=default, metavar="NAME", help=listed)

    add = parser.add_argument
    add(
        "collective",
        type=lambda text: text.replace("-", "_"),
        choices=_CALLS,
        metavar="COLLECTIVE",
        help=", ".join(_CALLS),
    )
    add("-b", "--minbytes", type=values.size, metavar="SIZE", help="smallest size (default: 8)")
    add("-e", "--maxbytes", type=values.size, metavar="SIZE", help="largest size (default: 32M)")
    add_number("-f", "--stepfactor", lowest=2, help="factor between sizes (default: 2)")
    add("-i", "--stepbytes", type=values.size, metavar="SIZE", help="or a fixed step between sizes")
    add_number("-n", "--iters", lowest=1, help="timed calls (default: about 0.1 s a size)")
    add_number("-w", "--warmup_iters", lowest=0, default=2, help="untimed calls (default: 2)")
    add_choice("-d", "--datatype", choices=(*_DTYPES, *_NCCL_DTYPES, "all"), default="float32")
    add_choice("-o", "--op", choices=(*_options.OPS, "all"), default="sum")
    add("-r", "--root", type=_root, default=0, metavar="N", help="a rank, or all (default: 0)")
    add_number("-c", "--check", lowest=0, default=1, help="0 skips the check of the results")
    add_choice("--algorithm", choices=_options.ALGORITHMS, default="auto")
    add_choice("--compression", choices=("none", *_options.CODECS), default="none")
    add_choice("--transport", choices=_options.TRANSPORTS, default="auto")
    add_choice("--gpu-transport", choices=_options.GPU_TRANSPORTS, default="auto")
    add_choice("--device", choices=("cpu", "cuda"), default="cpu")
    add_number(
        "--lanes",
        lowest=1,
        highest=_options.MAX_LANES,
        default=1,
        help="collectives to run at once (default: 1)",
    )
    add_number(
        "--ranks", lowest=1, highest=_MOST_LOCAL_RANKS, help="local ranks to start (default: 2)"
    )
    add("--compare", action="store_true", help="also measure torch.distributed")
    add_number("-g", "--ngpus", lowest=1, default=1, help="multiplies the local ranks")
    add_number("-t", "--nthreads", lowest=1, default=1, help="multiplies them too")
    add_number("-z", "--blocking", lowest=0, highest=1, help="calls on the CPU always block")
    add_number("-p", "--parallel_init", lowest=0, highest=1, help="has no effect")
    for flags, (value, reason) in _FIXED.items():
        add(*flags, type=values.only(value, reason), metavar=value, help=reason)


def _root(text: str) -> int | str:
    return text if text == "all" else values.whole(0)(text)


def run(arguments: argparse.Namespace) -> int:
    from bucketline._microbenchmark import job

    main = partial(_run_rank, _plan_sweep(arguments), arguments.json)
    if "RANK" not in os.environ:
        return job.start_local_job(main, _local_ranks(arguments))
    if arguments.ranks is not None:
        raise ValueError("--ranks starts its own ranks; leave it out under torchrun")
    if arguments.ngpus * arguments.nthreads > 1:
        raise ValueError("under torchrun a process is one rank: use -g 1 -t 1 and --nproc-per-node")
    return job.join_job(main)


def _local_ranks(arguments: argparse.Namespace) -> int:
    if "RANK" in os.environ:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    each = arguments.ngpus * arguments.nthreads
    ranks: int = arguments.ranks * each if arguments.ranks else max(each, 2)
    if ranks > _MOST_LOCAL_RANKS:
        raise ValueError(f"-g, -t and --ranks make {ranks} ranks; the most is {_MOST_LOCAL_RANKS}")
    return ranks


def _check_memory(each: int, ranks: int) -> None:
    """Or the kernel would kill a process, and maybe not one of these."""
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = ranks * each * _COPIES
    if needed > present:
        raise ValueError(
            f"the largest size needs {_text.size(needed)} on {_text.count(ranks, 'rank')}, "
            f"and this host has {_text.size(present)}"
        )


def _sizes(
    smallest: int | None, largest: int | None, factor: int | None, step: int | None
) -> Sequence[int]:
    if smallest is None:
        smallest = 8 if largest is None else min(8, largest)
    if largest is None:
        largest = max(smallest, 32 << 20)
    if smallest > largest:
        raise ValueError(f"-b {smallest} is more than -e {largest}")
    # As in nccl-tests, a factor overrides a step.
    if factor is None and step is not None:
        if step == 0 or (largest - smallest) // step >= _MOST_SIZES:
            raise ValueError(f"-i {step} makes more than {_MOST_SIZES:,} sizes")
        return range(smallest, largest + 1, step)
    sizes = [smallest]
    while (size := max(1, sizes[-1] * (factor or 2))) <= largest:
        sizes.append(size)
    return sizes


def _plan_sweep(arguments: argparse.Namespace) -> "Sweep":
    from bucketline._microbenchmark.sweep import Sweep

    collective = arguments.collective
    codec = _options.check_compression(arguments.compression, arguments.algorithm)
    if codec is not None and collective != "all_reduce":
        raise ValueError("--compression is for all_reduce only")
    if arguments.algorithm != "auto" and collective in _WITHOUT_ALGORITHMS:
        raise ValueError(f"{collective} has no choice of --algorithm")
    if arguments.blocking and arguments.device == "cuda":
        raise ValueError("-z 1 is for the CPU only; on a GPU the calls are queued")
    all_ops = ("sum", "avg") if codec else _options.OPS[: -len(_options.BITWISE_OPS)]
    ops = all_ops if arguments.op == "all" else (arguments.op,)
    dtype = _NCCL_DTYPES.get(arguments.datatype, arguments.datatype)
    sizes = _sizes(
        arguments.minbytes, arguments.maxbytes, arguments.stepfactor, arguments.stepbytes
    )
    if arguments.device == "cpu" and collective != "barrier":
        vectors = 2 if collective in ("all_to_all", "sendrecv") else 1
        _check_memory(sizes[-1] * vectors * arguments.lanes, _local_ranks(arguments))
    return Sweep(
        collective=collective,
        sizes=[0] if collective == "barrier" else sizes,
        dtypes=_DTYPES if dtype == "all" else (dtype,),
        ops=ops if "reduce" in collective else (None,),
        root=arguments.root if collective in _ROOTED else None,
        iterations=arguments.iters,
        warmup=arguments.warmup_iters,
        check=arguments.check > 0,
        algorithm=arguments.algorithm,
        compression=codec,
        lanes=arguments.lanes,
        transport=arguments.transport,
        gpu_transport=arguments.gpu_transport,
        device=arguments.device,
        compare=arguments.compare,
    )


def _run_rank(sweep: "Sweep", as_json: bool, group: "ProcessGroup") -> int:
    from bucketline._microbenchmark.sweep import measure

    names = ("device", "transport", "gpu_transport", "algorithm", "compression", "lanes")
    setting = {"collective": sweep.collective, "ranks": group.size()}
    setting |= {name: getattr(sweep, name) for name in names}
    rows: list[dict[str, Any]] = []

    def announce(case: "Case", number: int, total: int) -> None:
        if group.rank() == 0:
            progress.show(f"measuring {_text.size(case.nbytes)} ({number} of {total})")

    for row in measure(sweep, group, announce):
        if group.rank() == 0:
            progress.clear()
        if group.rank() == 0 and not as_json:
            if not rows:
                ways = {name: row[name] for name in ("gpu_path", "torch_backend") if name in row}
                print(_heading(setting | ways, sweep.compare))
            print(_line(row), flush=True)
        rows.append(row)
    if group.rank() == 0 and as_json:
        print(json.dumps({**setting, "results": rows}, indent=2), flush=True)
    return 1 if any(row["wrong"] for row in rows) else 0


def _heading(setting: dict[str, Any], compare: bool) -> str:
    case = _CASE.format("size", "count", "type", "redop", "root")
    figures = _FIGURES.format("time", "algbw", "busbw", "#wrong")
    units = _FIGURES.format("(us)", "(GB/s)", "(GB/s)", "")
    lines = ["  " + "  ".join(f"{name} {value or 'none'}" for name, value in setting.items())]
    if compare:
        owners = (name.rjust(len(figures)) for name in ("bucketline", "torch.distributed"))
        lines.append(" " * len(case) + "".join(owners))
        figures, units = 2 * figures + "  speed-up", 2 * units
    lines += [case + figures, _CASE.format("(B)", "(elements)", "", "", "") + units]
    return "\n".join(f"#{line[1:]}".rstrip() for line in lines)


def _line(row: dict[str, Any]) -> str:
    root = -1 if row["root"] is None else row["root"]
    line = _CASE.format(
        row["size"], row["count_per_rank"], row["type"], row["redop"] or "none", root
    )
    if "torch" not in row:
        return line + _figures(row)
    speed_up = row["torch"]["time_us"] / row["time_us"]
    return f"{line}{_figures(row)}{_figures(row['torch'])} {speed_up:8.1f}x"


def _figures(row: dict[str, Any]) -> str:
    numbers = (f"{row[name]:.2f}" for name in ("time_us", "algbw", "busbw"))
    return _FIGURES.format(*numbers, "N/A" if row["wrong"] is None else row["wrong"])
