"""Turns the arguments of `bucketline bench` into a sweep, and refuses those that cannot run."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bucketline import _options, _text

if TYPE_CHECKING:
    from bucketline._microbenchmark.sweep import Sweep

_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_WITHOUT_ALGORITHMS = ("gather", "scatter", "all_to_all", "sendrecv")
DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
MOST_LOCAL_RANKS = 256
_MOST_SIZES = 100_000
_COPIES = 2  # a buffer, and the values that it is filled from or checked against


def local_ranks(arguments: argparse.Namespace) -> int:
    if "RANK" in os.environ:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    each = arguments.ngpus * arguments.nthreads
    ranks: int = arguments.ranks * each if arguments.ranks else max(each, 2)
    if ranks > MOST_LOCAL_RANKS:
        raise ValueError(f"-g, -t and --ranks make {ranks} ranks; the most is {MOST_LOCAL_RANKS}")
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


def plan_sweep(arguments: argparse.Namespace) -> "Sweep":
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
    dtype = NCCL_DTYPES.get(arguments.datatype, arguments.datatype)
    sizes = _sizes(
        arguments.minbytes, arguments.maxbytes, arguments.stepfactor, arguments.stepbytes
    )
    if arguments.device == "cpu" and collective != "barrier":
        vectors = 2 if collective in ("all_to_all", "sendrecv") else 1
        _check_memory(sizes[-1] * vectors * arguments.lanes, local_ranks(arguments))
    return Sweep(
        collective=collective,
        sizes=[0] if collective == "barrier" else sizes,
        dtypes=DTYPES if dtype == "all" else (dtype,),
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
        lossless=arguments.lossless,
        device=arguments.device,
        compare=arguments.compare,
    )
