"""The backend leaves torch as it was, and no way of using a group harms the process."""

import contextlib
import gc
import inspect
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_calls import after
from torch.distributed import monitored_barrier
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

from ranks import run_ranks

CPU = torch.device("cpu")


def _parts_of_torch():
    operators = [name for name in torch._C._dispatch_get_all_op_names() if "c10d" in name]
    owners = (dist, dist.distributed_c10d, dist.ProcessGroup, dist.Work)
    return (
        {name: torch._C._dispatch_dump(name) for name in operators},
        [dict(inspect.getmembers(owner, inspect.isroutine)).items() for owner in owners[:2]],
        [dict(vars(owner)) for owner in owners[2:]],
        {name: id(table) for name, table in vars(dist.Backend).items() if isinstance(table, dict)},
        {type(table) for table in vars(dist.Backend).values() if isinstance(table, dict)},
    )


def _files_entered(action):
    files = set()
    sys.setprofile(lambda frame, event, value: files.add(frame.f_code.co_filename))
    try:
        action()
    finally:
        sys.setprofile(None)
    return files


def _gloo_beside_our_group():
    def use(group):
        dist.all_reduce(torch.ones(1), group=group)
        dist.all_reduce(torch.ones(1).to_sparse(), group=group)
        monitored_barrier(group)
        with FlopCounterMode(display=False) as counter:
            dist.all_gather_into_tensor(torch.zeros(2), torch.ones(1), group)
            assert len(_get_current_dispatch_mode_stack()) == 1
        assert not _get_current_dispatch_mode_stack() and counter.get_total_flops() == 0

    use(None)
    before = _parts_of_torch()
    ours = dist.new_group(backend="bucketline")
    use(ours)
    assert _parts_of_torch() == before
    for group, is_ours in ((ours, True), (None, False)):
        files = _files_entered(lambda group=group: use(group))
        assert any("/bucketline/_" in name or "_bucketline" in name for name in files) == is_ours

    name = dist.get_backend(ours)
    assert name == "bucketline" and name != "nccl" and name not in ("gloo", "nccl")
    assert type(pickle.loads(pickle.dumps(name))) is str


def test_nothing_of_torch_is_replaced_and_gloos_calls_never_enter_our_code():
    run_ranks(2, _gloo_beside_our_group)


def _try_every_method():
    """Each gets every list of arguments, which it may refuse."""
    hook, minute = (lambda *_: None), timedelta(minutes=1)
    guesses = [(), (CPU,), (minute,), (1,), (1, hook), (hook,), ("name",), ([0, 1],), (None,)]
    guesses += [(dist.ProcessGroup.BackendType.CUSTOM,), (dist.HashStore(), 1), (torch.ones(1),)]
    last = ["shutdown", "abort"]
    names = [name for name in vars(dist.ProcessGroup) if not name.startswith(("__", "_pybind"))]
    names = [name for name in names if name not in ("unbox", *last)]
    assert len(names) > 50 and "split_group" in names
    group = dist.new_group()
    for round in ("open", "closed"):
        for name in names + last:
            for arguments in guesses:
                with contextlib.suppress(RuntimeError, TypeError, ValueError):
                    result = getattr(group, name)(*arguments)
                    if isinstance(result, dist.Work):
                        _try_work(result)
        gc.collect()
        assert after(dist.all_reduce, torch.ones(1)).item() == 2, round


def _try_work(work):
    for name in vars(dist.Work):
        if not name.startswith(("__", "_pybind")):
            with contextlib.suppress(RuntimeError, TypeError):
                getattr(work, name)()


def test_no_method_of_a_group_or_a_work_crashes():
    run_ranks(2, _try_every_method, backend="bucketline")


def _split():
    world = dist.group.WORLD
    for ranks in ([], [0, 0], [0, 3], [-1]):
        with pytest.raises(ValueError, match="different ranks from 0 to 2"):
            world.split_group(ranks)
    with pytest.raises(NotImplementedError, match="new_group"):
        world.merge_remote_group(dist.HashStore(), 3)
    for _ in range(2):
        pair = world.split_group([2, 0], timedelta(seconds=77), group_desc="pair")
        assert (pair is None) == (world.rank() == 1)
        if pair is not None:
            pair.broadcast(tensor := torch.tensor([world.rank()]), 0).wait()
            assert tensor == 2 and pair.group_desc == "pair" and pair.options._timeout.seconds == 77
    if torch.__version__ >= "2.16":  # older ones split only groups that are bound to a GPU
        half = dist.split_group(split_ranks=[[0], [1, 2]])
        assert after(dist.all_reduce, torch.ones(1), group=half) == [1, 2, 2][world.rank()]


def test_a_group_can_be_split():
    run_ranks(3, _split, backend="bucketline")
