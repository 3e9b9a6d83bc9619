"""What deferring relies on in torch. These fail on a torch that changes it."""

import copy
import io
import mmap
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.dlpack import to_dlpack

from bucketline import _streams
from bucketline._hook.delivery.deferred import aliases, torch_internals
from bucketline._hook.delivery.deferred.locks import METADATA, Locks
from bucketline._hook.delivery.deferred.placeholder import Placeholder

SCRIPT = torch._C.CompilationUnit("""
def first(weights: List[Tensor]):
    return weights[0] * 1
""")


class _Counting(Locks):
    uses = 0

    def __init__(self):
        super().__init__(self._count)

    def _count(self, _):
        self.uses += 1


def _locked(value):
    (owner := _Counting()).lock([value])
    return owner


class _Blind(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return torch.ones(())


CROSSINGS = [
    *(torch.as_tensor, torch.sum, to_dlpack, _Blind.apply),
    *(copy.copy, copy.deepcopy, pickle.dumps, repr, len, list, torch.Tensor.data_ptr),
    lambda p: torch.as_tensor(p, dtype=torch.float64),
    lambda p: torch.cat([torch.ones(3), p]),
    lambda p: torch.ops.aten.mul.Tensor(p, torch.ones(3)),
    lambda p: torch.zeros(3).__setitem__(slice(None), p),
    lambda p: setattr(torch.zeros(3), "data", p),
    lambda p: SCRIPT.first([p]),
    lambda p: nn.functional.softmax(p, 0),
    lambda p: torch.add(torch.ones(3), other=p),
    lambda p: (2**p, -p, p[0]),
    lambda p: p.__class__(torch.ones(1)),
]


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_the_owner_hears_of_each_way_into_a_tensor(crossing):
    owner = _locked(parameter := nn.Parameter(torch.ones(3)))
    crossing(parameter)
    assert (owner.uses, type(parameter)) == (1, nn.Parameter)


@pytest.mark.filterwarnings("ignore")
def test_no_method_of_torchs_passes_a_lock():
    """Even if it is called through the class, where the object itself is not asked."""
    passed = set()
    for name, member in vars(torch._C.TensorBase).items():
        call = member if callable(member) else getattr(member, "__get__", None)
        if call is not None and call not in METADATA and not name.startswith("__"):
            owner = _locked(tensor := torch.ones(3))
            try:
                call(tensor)
            except Exception:
                continue
            passed |= set() if owner.uses else {name}
    reads_no_values = {"_fix_weakref", "_use_count", "_python_dispatch", "set_"}
    other_names_of_metadata = {"ndimension", "nelement", "_grad_fn", "_has_symbolic_sizes_strides"}
    assert passed <= reads_no_values | other_names_of_metadata


def test_metadata_and_the_gradient_need_no_wait():
    parameter, gradient = nn.Parameter(torch.ones(2, 3)), torch.zeros(2, 3)
    table = {parameter: 1}
    owner = _locked(parameter)
    parameter.grad = gradient
    assert (parameter.shape, parameter.numel(), parameter.dtype) == ((2, 3), 6, torch.float32)
    assert parameter.grad is gradient
    assert parameter in table
    assert not hasattr(parameter, "main_grad")
    assert owner.uses == 0


@pytest.mark.parametrize(
    "use", [lambda each: each.tolist(), lambda each: torch.empty(0).set_(each)]
)
def test_a_kept_storage_is_locked_too(use):
    owner = _locked(storage := torch.ones(3).untyped_storage())
    use(storage)
    assert owner.uses == 1


def test_what_is_detached_has_the_same_lock_and_then_its_usual_class():
    owner = _locked(parameter := nn.Parameter(torch.ones(3)))
    alias, tied = parameter.detach(), nn.Parameter(parameter)
    assert not isinstance(alias, nn.Parameter)
    assert (owner.uses, type(alias)) == (1, torch.Tensor)
    owner.unlock_all()
    assert (type(tied), tied.requires_grad, vars(tied)) == (nn.Parameter, True, {})
    assert tied.data_ptr() == parameter.data_ptr()


@pytest.mark.parametrize(
    "hold",
    [
        lambda tensor: tensor.data,
        lambda tensor: tensor[1:],
        lambda tensor: tensor.numpy(),
        lambda tensor: to_dlpack(tensor),
        lambda tensor: tensor * torch.ones(3, requires_grad=True),
        lambda tensor: tensor.share_memory_(),
    ],
)
def test_use_counts_show_each_holder(hold):
    usual, tensor = aliases._measured(False, False, False).tensor, torch.ones(3)
    assert not aliases.has_alias([tensor], usual)
    holder = hold(tensor)
    assert aliases.has_alias([torch.ones(3), tensor], usual), holder


def test_a_storage_that_was_sent_to_another_process_counts_as_aliased():
    """As torch notes it for a GPU's, which stays where it is."""
    usual, tensor = aliases._measured(False, False, False).tensor, torch.ones(3)
    sent = {"handle": reductions.StorageWeakRef(tensor.untyped_storage())}
    with mock.patch.object(reductions, "shared_cache", sent):
        assert aliases.has_alias([tensor], usual)


def test_borrowed_memory_counts_as_aliased_and_loaded_weights_do_not(tmp_path):
    usual = aliases._measured(False, False, False).tensor
    torch.save(torch.ones(4), saved := tmp_path / "saved weights")
    (path := tmp_path / "raw weights").write_bytes(bytes(16))
    (once_viewed := torch.ones(4)).numpy()

    def mapped(access):
        with path.open("r+b") as opened:
            memory = mmap.mmap(opened.fileno(), 0, access=access)
        return torch.frombuffer(memory, dtype=torch.float32)

    own = [torch.load(io.BytesIO(saved.read_bytes())), torch.load(saved, mmap=True), once_viewed]
    borrowed = [torch.from_numpy(np.ones(4)), torch.from_dlpack(np.ones(4))]
    borrowed += [mapped(mmap.ACCESS_WRITE), mapped(mmap.ACCESS_COPY)]
    borrowed.append(torch.from_numpy(np.memmap(path, np.float32, "c")))
    addresses = [each.data_ptr() for each in own]
    assert not aliases.has_alias(own, usual)
    assert [aliases.has_alias([each], usual) for each in borrowed] == [True] * 5
    assert [each.add_(1).data_ptr() for each in own] == addresses


def test_a_class_like_that_of_cuda_graphs_shows_that_it_has_had_an_instance():
    """A real graph would keep this process from deferring, so another class stands in."""
    derived = type("Derived", (torch._C.Graph,), {})
    assert not torch.version.cuda or type(torch.cuda.CUDAGraph) is type(derived)
    assert not _streams._has_had_instance(derived)
    (subclass := type("Subclass", (derived,), {}))()
    assert _streams._has_had_instance(subclass)
    assert _streams._has_had_instance(derived)


def _placeholder():
    """Its source does nothing but count the waits."""
    parameter = nn.Parameter(torch.zeros(2, 3))
    source = mock.Mock(parameters=[parameter], received=[torch.ones(2, 3)])
    parameter.grad = torch.ones(2, 3)
    with torch_internals.without_torch_functions():
        Placeholder.install(source, 0, Placeholder.templates([parameter])[0])
    return parameter, source


@pytest.mark.parametrize(
    "read",
    [
        lambda gradient: torch.from_dlpack(to_dlpack(gradient)).clone(),
        lambda gradient: (setattr(other := torch.zeros(1), "data", gradient), other.clone()),
    ],
)
def test_the_pointer_of_a_placeholder_is_refused(read):
    with pytest.raises(RuntimeError, match=r"pass its detach|incompatible tensor type"):
        read(_placeholder()[0].grad)


def test_torchs_clipping_takes_placeholders_as_one_list_and_does_not_wait():
    parameter, source = _placeholder()
    source.norms_of.return_value = [torch.tensor(3.0)] * 2
    assert nn.utils.clip_grad_norm_([parameter] * 2, 1.0) == pytest.approx(18**0.5)
    assert [each[0] for each in source.method_calls] == ["norms_of", "change"]


def test_step_hooks_of_both_kinds_are_seen():
    optimizer = torch.optim.SGD([torch.ones(1)])
    with register_optimizer_step_pre_hook(print), optimizer.register_step_pre_hook(repr):
        assert torch_internals.step_pre_hooks(optimizer)[-2:] == [print, repr]
