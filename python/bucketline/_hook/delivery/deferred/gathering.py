"""Ends a backward pass whose groups were reduce-scattered: the norms, then the all-gathers."""

import itertools
import operator

import torch

from bucketline._comm.context import Context
from bucketline._hook.backward import Backward, Halved
from bucketline._hook.delivery.deferred.group import PendingGroup
from bucketline._hook.delivery.deferred.norms import SharedNorms, Tensors
from bucketline._hook.delivery.deferred.step import PendingStep
from bucketline._hook.sender import Sender
from bucketline._hook.settings import Settings
from bucketline._planning import Group


class Gathering:
    def __init__(
        self, context: Context, settings: Settings, sender: Sender, step: PendingStep
    ) -> None:
        self._context, self._settings, self._sender, self._step = context, settings, sender, step
        self._known: dict[Group, tuple[Tensors, PendingGroup]] = {}  # with the buffers they view

    def start(self, backward: Backward) -> list[PendingGroup]:
        """Returns the groups in the order they will arrive."""
        in_turn = sorted(backward.halved, key=lambda each: each.group.turn)
        self._known = {each.group: self._find_or_make(backward, each) for each in in_turn}
        groups = [group for _, group in self._known.values()]
        if not groups:
            return []
        counts = [len(each.parameters) for each in groups]
        squares = backward.buffers[0].new_zeros(sum(counts), dtype=torch.float64)
        # The last to be gathered is the first that was reduce-scattered, as a rule.
        for halved, group, own in reversed(
            list(zip(in_turn, groups, squares.split(counts), strict=True))
        ):
            for work in halved.works:
                work.wait()
            group.norms.add_own_share(own)
        earlier_calls = self._sender.calls_in_flight
        summing = self._context.run("all_reduce", squares, async_op=True)
        backward.step.collectives += 1
        sizes = list(itertools.accumulate(each.late_bytes for each in in_turn))
        for halved, group, size in zip(in_turn, groups, sizes, strict=True):
            group.works = [summing, *self._sender.gather(backward, halved)]
            group.norms.summing, group.reach = summing, size / max(sizes[-1], 1)
        # Only now, so that the link goes from the last whole group straight on to these.
        self._sender.wait_for_first(earlier_calls)
        return groups

    def _find_or_make(self, backward: Backward, halved: Halved) -> tuple[Tensors, PendingGroup]:
        buffers = [backward.outgoing[index] for index in halved.group.buckets]
        known = self._known.get(halved.group)
        if known is not None and all(map(operator.is_, known[0], buffers)):
            return known
        flat, buckets = Tensors(), []
        for index, buffer in zip(halved.group.buckets, buffers, strict=True):
            layout = backward.layout[index]
            flat += layout.slices(buffer)
            buckets.append(
                dict(zip(layout.parameters, dict(layout.views(buffer)).values(), strict=True))
            )
        # A norm from shares depends on the plan, and so on timing.
        may_answer = not self._settings.is_deterministic
        norms = SharedNorms(flat, self._sender.own_elements(halved), may_answer=may_answer)
        return buffers, PendingGroup(buckets, norms, self._step.waiting, self._step.abort)
