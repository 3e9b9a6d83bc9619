"""Hooks a script's DDP module as it is made, and unhooks it if the script has a hook of its own."""

import sys
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook import HookState, comm_hook
from bucketline._hook.ddp import discovery, reducer
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.wrapping import bucket_cap_mb, register
from bucketline._run import say

_hooked_modules = 0


def hook(
    ddp: DistributedDataParallel, options: dict[str, Any], marker: Path, *, is_collective: bool
) -> None:
    """It waits for the other ranks only if DDP's constructor did: `init_sync=False` does not."""
    if type(ddp.module).__module__.startswith("bucketline."):
        return  # overlap_forward measures a small DDP module of its own
    name, is_rank_0 = type(ddp.module).__name__, ddp.process_group.rank() == 0
    state = HookState(**options)
    if not _is_accepted(ddp, state, is_collective):
        state.close()
        return
    own_sizes = reducer.bucket_sizes(ddp)
    if reducer.has_default_buckets(ddp) and (cap := bucket_cap_mb(state, ddp.device)):
        reducer.replace(ddp, reducer.uniform_sizes(ddp, cap))
        ddp.bucket_bytes_cap = own_sizes["bucket_bytes_cap"]  # for torch.compile, as in `wrap`
    if is_collective:
        register(ddp, state)
    else:
        ddp.register_comm_hook(state, comm_hook)  # it connects in the first backward pass
    _count_hooked(1, marker)
    # It runs when the module is freed, or else at exit, which for a forked rank skips atexit.
    report = Finalize(ddp, _print_report, [state, is_rank_0], exitpriority=0)

    def unhook(ddp: DistributedDataParallel, other_hook: str) -> None:
        report.cancel()
        state.close()
        reducer.replace(ddp, own_sizes)
        _count_hooked(-1, marker)
        if is_rank_0:
            say(f"leaving {name} to the comm hook that the script registers, {other_hook}")

    reducer.call_before_next_hook(ddp, unhook)


def _is_accepted(ddp: DistributedDataParallel, state: HookState, by_all_ranks: bool) -> bool:
    """If not, the first rank that refuses the module says why."""
    refusal = "it has a comm hook already" if discovery.calls_a_hook(ddp) else None
    try:
        state._check(ddp)
    except ValueError as error:
        refusal = str(error)
    group = ddp.process_group
    first = torch.tensor([group.rank() if refusal else group.size()], device=ddp.device)
    if by_all_ranks:
        dist.all_reduce(first, dist.ReduceOp.MIN, group)
    if first.item() == group.rank() and (by_all_ranks or group.rank() == 0):
        say(f"{type(ddp.module).__name__} trains as stock DDP: {refusal}")
    return first.item() == group.size()


def _count_hooked(change: int, marker: Path) -> None:
    global _hooked_modules
    _hooked_modules += change
    if _hooked_modules:
        marker.unlink(missing_ok=True)
    else:
        marker.touch()


@never_compiled
def _print_report(state: HookState, is_rank_0: bool) -> None:
    if is_rank_0:
        print(state.report(), file=sys.stderr)
