"""What the fault tests share. Five ranks, so that some are not the culprit's neighbours.

The one-second limits are checked on a pretended clock in tests/native, and measured in bench/.
"""

import os
import signal

import pytest
import torch

import bucketline
from bucketline import _core
from bucketline._comm import rendezvous
from bucketline._comm.rendezvous.over_store import StoreRendezvous
from ordering import meet

RANKS = 5
CULPRIT = 3

everywhere = pytest.mark.parametrize(
    ("transport", "setting"),
    [("shm", "plain"), ("tcp", "plain"), ("shm", "backward"), ("tcp", "backward")],
)


def stepper(setting, **options):
    """Returns a step, as a plain collective or a backward pass, and what to close afterwards."""
    if setting == "plain":
        comm, tensor = bucketline.Communicator(**options), torch.zeros(100_000)
        meet()
        return lambda: comm.all_reduce(tensor, algorithm="ring"), comm
    layers = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
    model = bucketline.wrap(layers, algorithm="ring", plan="wfbp", **options)

    def step():
        model(torch.ones(2, 300)).sum().backward()

    # DDP talks over its own process group in the first steps.
    for _ in range(3):
        step()
    meet()
    return step, bucketline.state_of(model)


def expect_failure(step, kind, words, ranks=(CULPRIT,)):
    with pytest.raises(kind, match=words) as caught:
        for _ in range(1000):
            step()
    assert caught.value.ranks == tuple(ranks)


def kill_self_at(stage, until=lambda *_: True, die=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    """Makes this rank die at a stage of its next set-up."""
    owner, name = {
        "waiting": (StoreRendezvous, "_raise_known_failure"),
        "greeting": (rendezvous, "describe_cores"),
        "locating": (rendezvous, "_locate_ranks"),
        "connecting": (_core, "Dispatcher"),
        "concluding": (StoreRendezvous, "connect"),
    }[stage]
    original = getattr(owner, name)

    def instead(*arguments):
        if stage == "concluding":
            kept = arguments[1](lambda: None)  # noqa: F841, as its connections must stay open
        return die() if until(*arguments[:1]) else original(*arguments)

    setattr(owner, name, instead)
