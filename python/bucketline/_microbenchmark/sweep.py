"""Measures a collective over sizes, dtypes and ops."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from bucketline._comm.communicator import Communicator
from bucketline._comm.launch_order import bind_launch_order
from bucketline._microbenchmark import gpu_paths
from bucketline._microbenchmark.case import SHARDED, Buffers, Case
from bucketline._microbenchmark.contenders import Call, bucketline_call, torch_call
from bucketline._microbenchmark.timing import seconds_per_call
from bucketline._options import BITWISE_OPS


@dataclasses.dataclass(frozen=True)
class Sweep:
    collective: str
    sizes: Sequence[int]
    dtypes: Sequence[str]
    ops: Sequence[str | None]
    root: int | Literal["all"] | None
    iterations: int | None
    warmup: int
    check: bool
    algorithm: str
    compression: str | None
    lanes: int
    transport: str
    device: str
    compare: bool
    gpu_transport: str = "auto"
    lossless: bool = False


def measure(
    sweep: Sweep, group: dist.ProcessGroup, announce: Callable[[Case, int, int], None]
) -> Iterator[dict[str, Any]]:
    """Yields each case's row, the same on all ranks, after `announce(case, number, total)`."""
    device = gpu_paths.own_gpu() if sweep.device == "cuda" else torch.device("cpu")
    with Communicator(
        group,
        lanes=sweep.lanes,
        transport=sweep.transport,
        gpu_transport=sweep.gpu_transport,
        lossless=sweep.lossless,
    ) as comm:
        backend, ways = "gloo", {}
        if sweep.device == "cuda":
            if sweep.lanes > 1:
                bind_launch_order()
            gpu = gpu_paths.connect(comm, device)
            backend, ways = "nccl" if gpu.nccl_serves else "gloo", {"gpu_path": gpu.path}
            ways |= {"torch_backend": backend} if sweep.compare else {}
        if sweep.compare:
            store = dist.PrefixStore("torch", group.get_group_store())
            dist.init_process_group(backend, store=store, rank=comm.rank, world_size=group.size())
        cases = list(_cases(sweep, comm))
        for number, case in enumerate(cases, 1):
            announce(case, number, len(cases))
            yield _measure_case(sweep, comm, case, device) | ways
        comm.barrier()
    if sweep.compare:
        dist.destroy_process_group()


def _cases(sweep: Sweep, comm: Communicator) -> Iterator[Case]:
    multiple = comm.world_size if sweep.collective in SHARDED else 1
    is_sweeping = len(sweep.dtypes) > 1 or (len(sweep.ops) > 1 and sweep.compression is None)
    roots = range(comm.world_size) if sweep.root == "all" else [sweep.root]
    for name, op, root, size in itertools.product(sweep.dtypes, sweep.ops, roots, sweep.sizes):
        dtype = getattr(torch, name)
        needs_floats = op == "avg" or sweep.compression is not None
        if is_sweeping and (op in BITWISE_OPS if dtype.is_floating_point else needs_floats):
            continue
        count = size // dtype.itemsize // multiple * multiple
        yield Case(
            sweep.collective,
            count,
            dtype,
            op,
            root,
            sweep.compression,
            comm.rank,
            comm.world_size,
        )


def _measure_case(
    sweep: Sweep, comm: Communicator, case: Case, device: torch.device
) -> dict[str, Any]:
    buffers = [Buffers(case, device) for _ in range(sweep.lanes)]

    def fill() -> None:
        for lane_buffers in buffers:
            lane_buffers.fill()

    def measure_calls(calls: list[Call], *, compresses: bool) -> dict[str, Any]:
        call = calls[0] if len(calls) == 1 else partial(_call_at_once, calls)
        fill()
        call()
        wrong = torch.tensor(sum(each.count_wrong() for each in buffers) if sweep.check else 0)
        comm.all_reduce(wrong)
        seconds = seconds_per_call(
            comm,
            call,
            iterations=sweep.iterations,
            warmup=sweep.warmup,
            # Repeated sums overflow, and a codec has less to do with infinities.
            prepare=fill if compresses else None,
            finish=torch.cuda.synchronize if device.type == "cuda" else lambda: None,
        ) / len(calls)
        return {
            "time_us": seconds * 1e6,
            "algbw": case.nbytes / seconds / 1e9,
            "busbw": case.nbytes / seconds / 1e9 * case.bus_factor,
            "wrong": int(wrong) if sweep.check else None,
        }

    ours = [bucketline_call(comm, case, each, sweep.algorithm, i) for i, each in enumerate(buffers)]
    row = {
        "size": case.nbytes,
        "count": case.count,
        "count_per_rank": case.count_per_rank,
        "type": str(case.dtype).removeprefix("torch."),
        "redop": case.op,
        "root": case.root,
        **measure_calls(ours, compresses=case.compression is not None),
    }
    if sweep.compare:
        row["torch"] = measure_calls([torch_call(case, each) for each in buffers], compresses=False)
    return row


def _call_at_once(calls: list[Call]) -> None:
    for work in [call(async_op=True) for call in calls]:
        work.wait()
