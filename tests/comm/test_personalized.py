"""gather, scatter and all_to_all put each share in its place."""

import itertools

import pytest
import torch

from bucketline import Communicator
from comm.reference import whole_numbers
from pretended_hosts import pretend_hosts
from ranks import run_ranks


def _gather_and_scatter(comm):
    rank, size = comm.rank, comm.world_size
    for count, root in itertools.product((0, 1, 13, 300_001), {0, size - 1}):
        shares = [whole_numbers(other, count) for other in range(size)]
        whole = torch.empty(size * count) if rank == root else None
        assert comm.gather(whole, shares[rank], root) is None
        assert rank != root or torch.equal(whole, torch.cat(shares))
        comm.scatter(share := torch.empty(count), whole, root, lane=1, async_op=True).wait()
        assert torch.equal(share, shares[rank])

    # In place, with a list and strides, and with a whole that the other ranks must leave alone.
    matrix = torch.full((5000, size), -1.0)
    matrix[:, rank] = rank
    untouched = matrix.clone()
    comm.gather(list(matrix.t()), matrix[:, rank])
    assert torch.equal(matrix, untouched if rank else torch.arange(size).expand(5000, size).float())
    comm.scatter(matrix[:, rank], (matrix + 1).t())
    assert (matrix[:, rank] == rank + 1).all()


def _all_to_all(comm):
    rank, ranks = comm.rank, range(comm.world_size)
    for length in (
        lambda sender, receiver: 0,
        lambda sender, receiver: (3 * sender + receiver) % 4,
        lambda sender, receiver: (0, 400_003, 17, 70_000)[(sender + 2 * receiver + 1) % 4],
    ):
        sent = [whole_numbers(10 * rank + other, length(rank, other)) for other in ranks]
        wanted = [whole_numbers(10 * other + rank, length(other, rank)) for other in ranks]
        sizes = [len(each) for each in wanted], [len(each) for each in sent]
        comm.all_to_all(output := torch.empty(sum(sizes[0])), torch.cat(sent), *sizes)
        assert torch.equal(output, torch.cat(wanted))
        outputs = [torch.empty(len(each), 2)[:, 0] for each in wanted]
        comm.all_to_all(outputs, sent, *sizes, lane=1, async_op=True).wait()
        assert torch.equal(torch.cat(outputs), torch.cat(wanted))

    for count in (1, 200_000):
        tensor = torch.cat(
            [whole_numbers(10 * rank + other, count, torch.int64) for other in ranks]
        )
        wanted = torch.cat(
            [whole_numbers(10 * other + rank, count, torch.int64) for other in ranks]
        )
        # Equal shares may be spelt out on some ranks only.
        sizes = (count,) * len(ranks) if rank == 0 else None
        comm.all_to_all(output := torch.empty_like(tensor), tensor, input_sizes=sizes)
        comm.all_to_all(tensor, tensor)
        assert torch.equal(output, wanted)
        assert torch.equal(tensor, wanted)


def _personalized(hosts):
    pretend_hosts(hosts)
    with Communicator() as comm:
        _gather_and_scatter(comm)
        _all_to_all(comm)


@pytest.mark.parametrize("hosts", [[0], [0, 0], [0, 1, 0, 1, 0]], ids=str)
def test_personalized_collectives(hosts):
    run_ranks(len(hosts), _personalized, hosts)
