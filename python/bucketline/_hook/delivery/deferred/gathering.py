"""Ends a backward pass whose groups were reduce-scattered: the norms, then the all-gathers."""

import itertools
import operator
from typing import NamedTuple

import torch

from bucketline._comm.context import Context
from bucketline._hook.backward import Backward, Halved
from bucketline._hook.delivery.deferred.backlog import Backlog, LateGroup
from bucketline._hook.delivery.deferred.norms import OwnShare
from bucketline._hook.delivery.deferred.proxy import Proxy
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings
from bucketline._planning import Group


class _Views(NamedTuple):
    """Of a deferred group's buffers. They serve for as long as those stay."""

    buffers: list[torch.Tensor]
    share: OwnShare
    late: LateGroup


class Gathering:
    def __init__(
        self, context: Context, settings: Settings, sender: Sender, backlog: Backlog
    ) -> None:
        self._context, self._settings = context, settings
        self._sender, self._backlog = sender, backlog
        self._views: dict[Group, _Views] = {}

    def start(self, backward: Backward) -> list[LateGroup]:
        """Returns the groups with their norms, in the order they will arrive."""
        self._views = {each.group: self._views_of(backward, each) for each in backward.halved}
        if not self._views:
            return []
        squares, before = self._own_squares(backward), self._sender.calls_in_flight
        summing = self._context.run("all_reduce", squares, async_op=True)
        backward.step.collectives += 1
        in_turn = sorted(backward.halved, key=lambda each: each.group.turn)
        sizes = list(itertools.accumulate(each.late_bytes for each in in_turn))
        groups = [self._views[each.group].late for each in in_turn]
        for halved, group, size in zip(in_turn, groups, sizes, strict=True):
            group.works = self._sender.gather(backward, halved)
            group.reach = size / max(sizes[-1], 1)
        # Only now, so that the link goes from the last whole group straight on to these.
        self._sender.wait_for_first(before)
        summing.wait()
        return groups

    def _own_squares(self, backward: Backward) -> torch.Tensor:
        counts = [len(each.late.gradients) for each in self._views.values()]
        squares = backward.buffers[0].new_zeros(sum(counts), dtype=torch.float64)
        for halved, own in zip(backward.halved, squares.split(counts), strict=True):
            for work in halved.works:
                work.wait()
            views = self._views[halved.group]
            views.share.add_squares(own)
            views.late.squares = own
        return squares

    def _views_of(self, backward: Backward, halved: Halved) -> _Views:
        buffers = [backward.outgoing[index] for index in halved.group.buckets]
        known = self._views.get(halved.group)
        if known is not None and all(map(operator.is_, known.buffers, buffers)):
            return known
        flat: list[torch.Tensor] = []
        shaped: list[tuple[torch.Tensor, torch.Tensor]] = []
        for index, buffer in zip(halved.group.buckets, buffers, strict=True):
            contents = backward.layout[index]
            flat += contents.slices(buffer)
            shaped += zip(contents.parameters, dict(contents.views(buffer)).values(), strict=True)
        late = LateGroup(self._backlog, shaped)
        for each in late.gradients:
            # A norm from shares depends on the plan, and so on timing.
            each.proxy = Proxy.of(each, answers_norms=not self._settings.is_deterministic)
        return _Views(buffers, OwnShare(flat, self._sender.own_elements(halved)), late)
