"""Readies a GPU's first lane when the hook connects, before the activations fill the card."""

import dataclasses

import torch

from bucketline import _options
from bucketline._hook.control import Control
from bucketline._hook.record.clock import clock_for
from bucketline._hook.settings import Settings

_FEWEST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20
_TENSORS_IN_A_GROUP = 8
_WORTH_FUSING = 0.95  # it also takes the memory's bandwidth from the backward pass


def prepare_gpu(
    control: Control, device: torch.device, gradient_bytes: int, settings: Settings
) -> None:
    """NCCL chooses its algorithm by size, and allocates the buffers of each at its first use."""
    context, size = control.context, min(max(gradient_bytes, _FEWEST_BYTES), _MOST_BYTES)
    if context.gpu.is_over_tcp:
        size = _FEWEST_BYTES  # our own channels take all their memory at the first call
    scratch = torch.zeros(size // 4, dtype=torch.float32, device=device)
    # Asked of a copy, since torch's switch for determinism counts as of the first backward pass.
    algorithm = dataclasses.replace(settings).only_algorithm(context.hosts) or "auto"
    if settings.compression is not None:
        context.run("all_reduce", scratch[:1024], op="sum")  # as overflow flags are

    def run_each_size(name: str) -> None:
        count, codec = len(scratch), settings.compression
        while count:
            context.run("all_reduce", scratch[:count], op="avg", algorithm=name, compression=codec)
            count //= 16

    run_each_size(algorithm)
    if algorithm == "auto" and context.gpu.path != "nccl" and not context.gpu.is_over_tcp:
        # The probe compares these two with the other algorithms of the peer transport.
        if _options.has_levels(context.world_size, len(set(context.hosts))):
            context.run("all_reduce", scratch, algorithm="hierarchical")
        if context.gpu.nccl_serves:
            run_each_size("nccl")
    uses_nccl = algorithm in ("auto", "nccl") and context.gpu.nccl_serves and context.world_size > 1
    # DDP cuts the same buckets on all ranks, so they can be reduced where they lie.
    context.reduce_in_place(_fusion_limit(control, scratch) if uses_nccl else 0)
    context.await_gpu()


def _fusion_limit(control: Control, scratch: torch.Tensor) -> int:
    """The size below which a group's tensors are reduced faster if copied into one buffer."""
    size, limit = 1 << 14, 0
    while _TENSORS_IN_A_GROUP * size <= scratch.nbytes:
        tensors = scratch[: _TENSORS_IN_A_GROUP * size // 4].chunk(_TENSORS_IN_A_GROUP)
        fused, apart = (_time_group(control, tensors, each) for each in (2 * size, 0))
        if fused > _WORTH_FUSING * apart:
            break
        size, limit = 4 * size, 2 * size
    return limit


def _time_group(control: Control, tensors: tuple[torch.Tensor, ...], fusion_limit: int) -> float:
    clock, marks = clock_for(tensors[0].device), []
    control.context.reduce_in_place(fusion_limit)
    for _ in range(4):  # the first only waits for the last rank
        control.context.run("all_reduce", tensors, op="avg", algorithm="nccl")
        marks.append(clock.now())
    return control.all_reduce([min(map(clock.seconds, marks, marks[1:]))], "max")[0]
