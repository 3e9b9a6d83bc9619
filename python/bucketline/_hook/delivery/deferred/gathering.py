"""Ends a backward pass whose groups were reduce-scattered: the norms, then the all-gathers."""

import itertools
import operator

import torch

from bucketline._comm.context import Context
from bucketline._hook.backward import Backward, Halved
from bucketline._hook.delivery.deferred.group import GroupLayout, PendingGroup, Step
from bucketline._hook.delivery.deferred.norms import SharedNorms
from bucketline._hook.sender import Sender
from bucketline._planning import Group


class Gathering:
    def __init__(
        self, context: Context, sender: Sender, step: Step, *, is_deterministic: bool
    ) -> None:
        self._context, self._sender, self._step = context, sender, step
        self._may_answer = not is_deterministic  # a norm from shares depends on the plan
        self._layouts: dict[Group, GroupLayout] = {}

    def start(self, backward: Backward) -> list[PendingGroup]:
        """Returns the groups in the order they will arrive."""
        in_turn = sorted(backward.halved, key=lambda each: each.group.turn)
        self._layouts = {each.group: self._layout_of(backward, each) for each in in_turn}
        if not in_turn:
            return []
        counts = [len(each.parameters) for each in self._layouts.values()]
        squares = backward.buffers[0].new_zeros(sum(counts), dtype=torch.float64)
        parts = dict(zip(self._layouts, squares.split(counts), strict=True))
        for halved in backward.halved:
            for work in halved.works:
                work.wait()
            self._layouts[halved.group].share.add_to(parts[halved.group])
        earlier_calls = self._sender.calls_in_flight
        summing = self._context.run("all_reduce", squares, async_op=True)
        backward.step.collectives += 1
        groups, sizes = [], list(itertools.accumulate(each.late_bytes for each in in_turn))
        for halved, size in zip(in_turn, sizes, strict=True):
            works = [summing, *self._sender.gather(backward, halved)]
            norms = SharedNorms(parts[halved.group], summing, may_answer=self._may_answer)
            layout, reach = self._layouts[halved.group], size / max(sizes[-1], 1)
            groups.append(PendingGroup(layout, works, norms, self._step, reach))
        # Only now, so that the link goes from the last whole group straight on to these.
        self._sender.wait_for_first(earlier_calls)
        return groups

    def _layout_of(self, backward: Backward, halved: Halved) -> GroupLayout:
        buffers = [backward.outgoing[index] for index in halved.group.buckets]
        known = self._layouts.get(halved.group)
        if known is not None and all(map(operator.is_, known.buffers, buffers)):
            return known
        buckets = [backward.layout[index] for index in halved.group.buckets]
        return GroupLayout(buckets, buffers, self._sender.own_elements(halved))
