"""Ends a backward pass whose groups were reduce-scattered: the norms, then the all-gathers."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from bucketline import _streams
from bucketline._comm.context import Context
from bucketline._hook.backward import Backward, Halved
from bucketline._hook.delivery.deferred.group import PendingGroup, Supervisor
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings
from bucketline._planning import Group


class _OwnShare:
    """The pieces of a group's gradients of which this rank has the averages."""

    def __init__(self, flat: Sequence[torch.Tensor], ranges: Iterable[tuple[int, int]]) -> None:
        """The ranges count the elements of all the gradients."""
        starts = [0, *itertools.accumulate(map(torch.numel, flat))]
        self._pieces: list[torch.Tensor] = []
        owners = []
        for start, stop in ranges:
            for at in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
                self._pieces.append(flat[at][max(0, start - starts[at]) : stop - starts[at]])
                owners.append(at)
        self._owners = torch.tensor(owners, dtype=torch.int64).to(flat[0].device, non_blocking=True)

    def add_squares(self, squares: torch.Tensor) -> None:
        """They are float64, so that they are finite unless a value is not."""
        if not self._pieces:
            return
        norms = None
        if not _streams.is_gpu(squares.device):
            # There the wide type would cost a copy, and it costs no wait to look first.
            norms = self._norms(torch.promote_types(self._pieces[0].dtype, torch.float32))
        if norms is None or not norms.isfinite().all():
            norms = self._norms(torch.float64)
        squares.index_add_(0, self._owners, norms.double().square_())

    def _norms(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack(torch._foreach_norm(self._pieces, 2, dtype=dtype))


class _Views(NamedTuple):
    """Of a deferred group's buffers. They serve for as long as those stay."""

    buffers: list[torch.Tensor]
    share: _OwnShare
    pending: PendingGroup


class Gathering:
    def __init__(
        self, context: Context, settings: Settings, sender: Sender, supervisor: Supervisor
    ) -> None:
        self._context, self._settings = context, settings
        self._sender, self._supervisor = sender, supervisor
        self._views: dict[Group, _Views] = {}

    def start(self, backward: Backward) -> list[PendingGroup]:
        """Returns the groups with their norms, in the order they will arrive."""
        self._views = {each.group: self._views_of(backward, each) for each in backward.halved}
        if not self._views:
            return []
        squares, before = self._own_squares(backward), self._sender.calls_in_flight
        summing = self._context.run("all_reduce", squares, async_op=True)
        backward.step.collectives += 1
        in_turn = sorted(backward.halved, key=lambda each: each.group.turn)
        sizes = list(itertools.accumulate(each.late_bytes for each in in_turn))
        groups = [self._views[each.group].pending for each in in_turn]
        for halved, group, size in zip(in_turn, groups, sizes, strict=True):
            group.works = self._sender.gather(backward, halved)
            group.reach = size / max(sizes[-1], 1)
        # Only now, so that the link goes from the last whole group straight on to these.
        self._sender.wait_for_first(before)
        summing.wait()
        return groups

    def _own_squares(self, backward: Backward) -> torch.Tensor:
        counts = [len(each.pending.members) for each in self._views.values()]
        squares = backward.buffers[0].new_zeros(sum(counts), dtype=torch.float64)
        for halved, own in zip(backward.halved, squares.split(counts), strict=True):
            for work in halved.works:
                work.wait()
            views = self._views[halved.group]
            views.share.add_squares(own)
            views.pending.squares = own
        return squares

    def _views_of(self, backward: Backward, halved: Halved) -> _Views:
        buffers = [backward.outgoing[index] for index in halved.group.buckets]
        known = self._views.get(halved.group)
        if known is not None and all(map(operator.is_, known.buffers, buffers)):
            return known
        flat: list[torch.Tensor] = []
        buckets = []
        for index, buffer in zip(halved.group.buckets, buffers, strict=True):
            contents = backward.layout[index]
            flat += contents.slices(buffer)
            views = dict(contents.views(buffer)).values()
            buckets.append(dict(zip(contents.parameters, views, strict=True)))
        # A norm from shares depends on the plan, and so on timing.
        answers_norms = not self._settings.is_deterministic
        pending = PendingGroup(self._supervisor, buckets, answers_norms=answers_norms)
        return _Views(buffers, _OwnShare(flat, self._sender.own_elements(halved)), pending)
