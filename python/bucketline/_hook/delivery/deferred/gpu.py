"""Orders a deferred update among a GPU's streams, without making the host wait."""

import contextlib
from collections.abc import Iterator

import torch

from bucketline import _streams
from bucketline._hook.delivery.deferred.locks import CURE


def current_streams(device: torch.device) -> set[_streams.Stream]:
    """One on a GPU, and none on the host."""
    return {_streams.current(device)} if _streams.is_gpu(device) else set()


@contextlib.contextmanager
def in_order(device: torch.device, earlier: set[_streams.Stream]) -> Iterator[None]:
    """The work inside follows the `earlier` streams, and every stream of the GPU follows it.

    Any of them may read the weights next, having synchronized with the optimizer's step alone.
    """
    for current in current_streams(device):
        for stream in earlier - {current}:
            current.wait_stream(stream)
    yield
    if _streams.is_gpu(device):
        _streams.make_all_wait(_streams.mark(device))


def may_replay_graphs(device: torch.device) -> bool:
    """A CUDA graph reads through bare addresses, which no lock guards and no use count shows."""
    return _streams.is_gpu(device) and _streams.has_made_graph()


def refuse_capture(device: torch.device) -> None:
    if _streams.is_gpu(device) and _streams.is_capturing():
        raise RuntimeError(f"a CUDA graph cannot capture a deferred update; {CURE}")
