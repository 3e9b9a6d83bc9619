"""Puts the events of a test in order, where a sleep would only make that order likely."""

import collections
import contextlib
import itertools
import logging
import os
import re
import threading
import time

import torch.distributed as dist

from bucketline._comm import rendezvous

_MEETINGS = collections.defaultdict(itertools.count)


def meet(ranks=None):
    """Returns once all of `ranks`, or else all ranks, have called it.

    Use it before a rank dies or causes a failure, which would otherwise reach slower ranks in an
    earlier call. Unlike a barrier, it works even if a rank dies as soon as it returns.
    """
    ranks = tuple(ranks or range(dist.get_world_size()))
    store, name = dist.distributed_c10d._get_default_store(), f"{ranks}/{next(_MEETINGS[ranks])}"
    store.set(f"meeting/{name}/{dist.get_rank()}", "")
    store.wait([f"meeting/{name}/{rank}" for rank in ranks])


def await_true(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def warn_of_waits_after(seconds):
    """It holds for the communicators that this process then makes."""
    rendezvous.WARN_AFTER_SECONDS = seconds


@contextlib.contextmanager
def after_a_warning(action, words="has waited"):
    """Runs `action` on another thread once a call has warned of its wait, and so is in it."""
    # The delay lets the call return from the logger to its wait.
    timer, handler = threading.Timer(0.05, action), logging.Handler()

    def emit(record):
        if timer.ident is None and re.search(words, record.getMessage()):
            timer.start()

    handler.emit = emit
    logging.getLogger("bucketline").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("bucketline").removeHandler(handler)
    assert timer.ident is not None, f"no warning said {words!r}"


def signal_during_a_wait(number):
    """Call `warn_of_waits_after` before connecting."""
    return after_a_warning(lambda: os.kill(os.getpid(), number))
