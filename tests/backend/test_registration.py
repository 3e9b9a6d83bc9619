"""How torch finds the backend, and which ways to ask for it work."""

import gc

import pytest
import torch
import torch.distributed as dist

import _bucketline_entry
import bucketline
from ranks import run_python, run_ranks


def test_importing_torch_loads_nothing_of_the_package_and_leaves_gloo_as_it_was(tmp_path):
    """Even a bucketline.py of the user's does no harm."""
    (tmp_path / "bucketline.py").write_text("raise SystemExit('imported')")
    program = (
        "import torch.distributed as dist;"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "print(dist.is_backend_available('bucketline'), dist.group.WORLD.name());"
        "dist.destroy_process_group();"
        "print(dist.BackendConfig('bucketline'))"
    )
    done = run_python("-c", program, cwd=tmp_path)
    printed = "True gloo\ncpu:bucketline,cuda:bucketline\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


def test_a_torch_that_cannot_register_it_is_only_warned(monkeypatch):
    monkeypatch.delattr(dist.Backend, "backend_list")
    with pytest.warns(UserWarning, match="cannot use the bucketline backend"):
        _bucketline_entry.register()


def test_a_program_needs_no_import_and_may_exit_with_its_group_in_use():
    program = (
        "import torch, torch.distributed as dist;"
        "dist.init_process_group('bucketline', store=dist.HashStore(), rank=0, world_size=1);"
        "print(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait())"
    )
    done = run_python("-c", program)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[tensor([1.])]\n", "")


class PlainStore(dist.Store):
    """It has only the methods that Gloo needs."""

    def __init__(self, inner):
        super().__init__()
        self._inner = inner

    def set(self, key, value):
        self._inner.set(key, value)

    def get(self, key):
        return self._inner.get(key)

    def add(self, key, amount):
        return self._inner.add(key, amount)

    def wait(self, keys, timeout=None):
        self._inner.wait(keys)


def _sum_of_ones(group=None):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def _ask_in_several_ways(path):
    for backend in ("bucketline", "BUCKETLINE", "cpu:bucketline"):
        assert _sum_of_ones(dist.new_group(backend=backend)) == 2
    with pytest.raises(ValueError, match="takes no pg_options"):
        dist.new_group(backend="bucketline", pg_options=object())

    rank, files = dist.get_rank(), dist.FileStore(path)
    dist.barrier()
    for store in (files, files, PlainStore(files)):
        dist.destroy_process_group()
        dist.init_process_group("bucketline", store=store, rank=rank, world_size=2)
        assert _sum_of_ones() == _sum_of_ones(dist.new_group()) == 2
    dist.destroy_process_group()


def test_names_and_stores(tmp_path):
    run_ranks(2, _ask_in_several_ways, str(tmp_path / "store"))


def _use_mixed_groups():
    cuda = torch.device("cuda")
    for backend in ("cpu:bucketline,cuda:gloo", "cuda:gloo,cpu:bucketline"):
        group = dist.new_group(backend=backend)
        gc.collect()
        assert _sum_of_ones(group) == 2
        assert group._get_backend(torch.device("cpu")).name() == "bucketline"
        if torch.__version__ >= "2.14":
            assert group._get_backend(cuda).name() == "gloo"
            rank = dist.get_rank()
            alone = group.split_group([rank], group_name=f"{backend} {rank}")
            assert _sum_of_ones(alone) == 1
        else:
            with pytest.raises(RuntimeError, match=r"from torch 2.14.*new_group"):
                group.context.gpu.open(0, None)
        with bucketline.Communicator(group) as comm:
            comm.barrier()
        with pytest.raises(bucketline.MismatchError):
            dist.all_reduce(torch.ones(1 + dist.get_rank()), group=group)
        dist.destroy_process_group(group)
    if torch.__version__ >= "2.14":
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        assert _sum_of_ones(dist.new_group(backend="cpu:bucketline,cuda:gloo")) == 2
        # The error would close the debug wrapper's Gloo group while the other rank still connects.
        dist.set_debug_level(dist.DebugLevel.OFF)
        with pytest.raises(ValueError, match='write just "bucketline"'):
            dist.new_group(backend="cpu:gloo,cuda:bucketline")


def test_a_second_backend_in_one_group_works_or_is_refused_with_the_cure():
    run_ranks(2, _use_mixed_groups)
