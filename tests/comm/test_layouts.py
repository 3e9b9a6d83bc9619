"""Fused lists and strided tensors."""

import itertools
import random
import time

import pytest
import torch

from bucketline import Communicator
from comm.reference import ALGORITHMS, reduced, whole_numbers
from ranks import run_ranks

GUARD = -99.0


def _fused_lists(transport):
    with Communicator(transport=transport) as comm:
        count = 300_007
        for algorithm in ALGORITHMS:
            # Each rank cuts the vector in places of its own, and leaves a guard between the parts.
            cuts = sorted(random.Random(comm.rank).choices(range(count), k=200))
            bounds = list(itertools.pairwise([0, 0, *cuts, count]))
            memory = torch.full((count + len(bounds),), GUARD)
            parts = [memory[begin + i : end + i] for i, (begin, end) in enumerate(bounds)]
            for part, (begin, end) in zip(parts, bounds, strict=True):
                part.copy_(whole_numbers(comm.rank, 1000).repeat(301)[begin:end])
            comm.all_reduce(parts, algorithm=algorithm)
            assert torch.equal(torch.cat(parts), reduced(comm.world_size, 1000).repeat(301)[:count])
            assert (memory == GUARD).sum() == len(bounds)

        comm.all_reduce([])
        gathered = [torch.empty(2, 3) for _ in range(comm.world_size)]
        comm.all_gather(tuple(gathered), torch.full((2, 3), float(comm.rank)))
        assert [part.unique().item() for part in gathered] == [0, 1, 2]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_fused_lists(transport):
    run_ranks(3, _fused_lists, transport)


def _view(kind, dtype):
    """A 6x5x33x41 view, and the memory around it."""
    memory = torch.full((8, 10, 41, 41), GUARD, dtype=dtype)
    count = 6 * 5 * 33 * 41
    views = [
        memory.view(-1)[7 : 7 + count].view(6, 5, 33, 41),
        memory.view(-1)[:count].view(6, 33, 41, 5).permute(0, 3, 1, 2),
        memory[1:7, ::2, 4:37],
        memory.transpose(2, 3)[:6, 3:8, :33],
    ]
    assert views[1].is_contiguous(memory_format=torch.channels_last)
    return views[kind % 4], memory


def _layouts_that_differ():
    with Communicator() as comm:
        rank, size = comm.rank, comm.world_size
        dtypes = (torch.float16, torch.float32, torch.complex128)
        for shift, (algorithm, dtype) in enumerate(itertools.product(ALGORITHMS, dtypes)):
            view, memory = _view(rank + shift, dtype)
            count = view.numel()
            own, total = whole_numbers(rank, count, dtype), reduced(size, count, dtype)

            view.copy_(own.view_as(view))
            comm.all_reduce(view, algorithm=algorithm)
            assert torch.equal(view.flatten(), total)

            view.copy_(own.view_as(view))
            share = torch.empty(count // size, 2, dtype=dtype)[:, 1]
            comm.reduce_scatter(share, view, algorithm=algorithm)
            comm.all_gather(view, share, algorithm=algorithm, async_op=True).wait()
            assert torch.equal(view.flatten(), total)

            view.copy_(own.view_as(view))
            comm.broadcast(view, root=1, algorithm=algorithm)
            assert torch.equal(view.flatten(), whole_numbers(1, count, dtype))
            assert (memory == GUARD).sum() == memory.numel() - count


def test_layouts_that_differ_between_ranks():
    run_ranks(3, _layouts_that_differ)


def _views_that_only_seem_to_overlap():
    with Communicator() as comm:
        matrix = torch.ones(50, 3)
        comm.all_reduce([matrix[:, 2], matrix[:, 0]])
        assert (matrix == torch.tensor([2, 1, 2])).all()

        # Elements 0, 2, 4, 3, 5, 7: no slice has such strides, yet none occurs twice.
        line = torch.ones(8)
        comm.all_reduce(line.as_strided((2, 3), (3, 2)))
        assert line.tolist() == [2, 1, 2, 2, 2, 2, 1, 2]

        scalar, weight = torch.tensor(1.0), torch.nn.Parameter(torch.ones(3))
        comm.all_reduce([scalar, weight])
        assert scalar.item() == 2
        assert weight.tolist() == [2, 2, 2]

        gathered = torch.empty(2, 4)
        comm.all_gather(gathered, torch.tensor(float(comm.rank)).expand(4))
        assert gathered.tolist() == [[0] * 4, [1] * 4]

        for algorithm in ALGORITHMS:
            whole = whole_numbers(comm.rank, 200_000)
            own_share = whole.view(2, -1)[comm.rank]
            comm.reduce_scatter(own_share, whole, algorithm=algorithm)
            comm.all_gather(whole, own_share, algorithm=algorithm)
            assert torch.equal(whole, reduced(2, 200_000))

            # The two sides are cut differently, and the second time have gaps.
            for stride in (1, 2):
                whole = whole_numbers(comm.rank, 6000).repeat_interleave(stride)[::stride]
                parts = list(whole.tensor_split([7, 3500]))
                own_share = list(whole.view(2, -1)[comm.rank].tensor_split([1000]))
                comm.reduce_scatter(own_share, parts, algorithm=algorithm)
                comm.all_gather(parts, own_share, algorithm=algorithm)
                assert torch.equal(whole, reduced(2, 6000))
                with pytest.raises(ValueError, match="overlap"):
                    comm.all_gather(parts, own_share[::-1], algorithm=algorithm)


def test_views_that_only_seem_to_overlap():
    run_ranks(2, _views_that_only_seem_to_overlap)


def _lazy_views():
    def views(*values):
        """All hold these values, with other strides and flags."""
        plain = torch.tensor(values, dtype=torch.float32)
        imaginary = (plain * -1j).conj().imag
        return [torch._neg_view(-plain), imaginary, (plain * -1j).conj().imag[:, None]]

    with Communicator() as comm:
        own = comm.rank + 1
        for summed, sent, gathered in zip(views(own, 5), views(own), views(0, 0), strict=True):
            comm.all_reduce([summed, torch.ones(1)])
            comm.all_gather(gathered, sent)
            assert summed.flatten().tolist() == [3, 10]
            assert gathered.flatten().tolist() == [1, 2] and sent.item() == own

        def poll(work):
            while not work.is_completed():
                time.sleep(0.001)

        # Only rank 1's is a view.
        for finish in (lambda work: work.wait(), lambda work: work.get_future().wait(), poll):
            tensor = torch.tensor([1 - 2j]).conj() if comm.rank else torch.tensor([1 + 2j])
            finish(comm.all_reduce(tensor, async_op=True))
            assert tensor.item() == 2 + 4j
        with torch.inference_mode():
            received = views(own)[0]
        (comm.recv if comm.rank else comm.send)(received, 1 - comm.rank, async_op=True).wait()
        assert received.item() == 1
        comm.broadcast(never_awaited := views(own)[1], root=1, async_op=True)
    assert never_awaited.item() == 2


def test_negated_and_conjugated_views_travel_with_their_values():
    run_ranks(2, _lazy_views)
