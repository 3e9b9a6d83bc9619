"""The ranks disagree on a call, or at set-up."""

import pytest
import torch
import torch.distributed as dist
from fault_cases import CULPRIT, RANKS, expect_failure

import bucketline
from bucketline import CollectiveTimeout, Communicator, MismatchError
from bucketline._comm import rendezvous
from ordering import meet
from ranks import run_ranks

# What the others call, what the culprit changes, and what the message must show.
DISAGREEMENTS = [
    ({}, {"collective": "broadcast"}, r"rank 3 has broadcast\(.*ranks .* have all_reduce"),
    ({}, {"sizes": [1001]}, "rank 3 has count=1001; ranks .* have count=1000"),
    ({}, {"sizes": [0]}, "count=0; .* count=1000"),
    ({"sizes": [0]}, {"sizes": [900_000]}, "count=900000; .* count=0"),
    ({}, {"dtype": torch.int32}, "dtype=int32; .* dtype=float32"),
    ({}, {"op": "max"}, "op=max; .* op=sum"),
    ({"algorithm": "ring"}, {"algorithm": "tree"}, "algorithm=tree; .* algorithm=ring"),
    ({}, {"compression": "fp16"}, "compression=fp16; .* compression=none"),
    ({"compression": "int8"}, {"sizes": [300, 700]}, "tensor_sizes"),
    ({"compression": "int4"}, {"sizes": [300, 700]}, "tensor_sizes"),
    # The culprit only sends; then it is last in the chain, and nobody receives from it.
    ({"collective": "broadcast"}, {"root": CULPRIT}, "root=3; .* root=0"),
    ({"collective": "broadcast", "root": 4, "algorithm": "chain"}, {"sizes": [9]}, "count=9"),
    ({"collective": "reduce", "root": CULPRIT}, {"root": 1}, "root=1; .* root=3"),
]


def _call(comm, collective="all_reduce", sizes=(1000,), dtype=torch.float32, **options):
    getattr(comm, collective)([torch.ones(size, dtype=dtype) for size in sizes], **options)


def _disagree_on_calls(transport):
    for usual, odd, words in DISAGREEMENTS:
        with Communicator(transport=transport) as comm:
            _call(comm, **usual)
            meet()
            with pytest.raises(MismatchError, match=f"call 2 of lane 0.*{words}") as caught:
                _call(comm, **(usual | odd if comm.rank == CULPRIT else usual))
            assert caught.value.ranks == (CULPRIT,)
            expect_failure(comm.barrier, MismatchError, words)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_disagree_on_a_call(transport):
    run_ranks(RANKS, _disagree_on_calls, transport)


def _disagree_in_backward(transport):
    layer = torch.nn.Linear(8, 8, dtype=torch.float32)
    if dist.get_rank() == CULPRIT:
        layer = torch.nn.Linear(8, 4)
    model = bucketline.wrap(layer, transport=transport, init_sync=False)
    meet()
    expect_failure(lambda: model(torch.ones(8)).sum().backward(), MismatchError, "count=36")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_have_different_models(transport):
    run_ranks(RANKS, _disagree_in_backward, transport)


def _two_disagree():
    with Communicator() as comm:
        expect_failure(lambda: _call(comm, sizes=[comm.rank]), MismatchError, "count=1", [0, 1])


def test_without_a_majority_all_are_named():
    run_ranks(2, _two_disagree)


def _disagree_at_set_up():
    is_culprit = dist.get_rank() == CULPRIT
    expect_failure(
        lambda: Communicator(lanes=3 if is_culprit else 2),
        MismatchError,
        "lanes at set-up: 3 on rank 3; 2 on ranks 0, 1, 2, 4",
    )

    def train():
        model = bucketline.wrap(torch.nn.Linear(2, 2), plan="single" if is_culprit else "wfbp")
        model(torch.ones(2)).sum().backward()

    expect_failure(train, MismatchError, "plan at set-up: 'single' on rank 3")

    version = bucketline.__version__
    bucketline.__version__ = "9.9" if is_culprit else version
    expect_failure(Communicator, MismatchError, "version at set-up: '9.9' on rank 3")
    bucketline.__version__ = version
    Communicator().close()


def test_ranks_disagree_at_set_up():
    run_ranks(RANKS, _disagree_at_set_up)


def _one_never_arrives(absent):
    rendezvous.SHORTEST_SET_UP_SECONDS = 0
    Communicator().close()
    dist.barrier()
    if dist.get_rank() != absent:
        words = f"rank {absent} did not arrive at set-up"
        expect_failure(lambda: Communicator(timeout=2.5), CollectiveTimeout, words, [absent])
    dist.barrier()
    if dist.get_rank() == absent == CULPRIT:
        expect_failure(
            lambda: Communicator(timeout=0.3), CollectiveTimeout, "rank 3 did not arrive"
        )
    dist.barrier()
    with Communicator() as comm:
        comm.barrier()


@pytest.mark.parametrize("absent", [0, CULPRIT])
def test_a_rank_never_arrives_at_set_up(absent):
    run_ranks(RANKS, _one_never_arrives, absent)
