"""Reads that Python does not see: TorchScript, DLPack, C++ and Bucketline's own core."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import cpp_extension
from torch.utils.dlpack import from_dlpack, to_dlpack

import bucketline
from hook.deferring import STEPS, like_stock, pending, sgd, usual_loop
from hook.harness import Mlp, batch, loss_of
from ranks import run_ranks

SCRIPT = torch._C.CompilationUnit("""
def doubled(tensor: Tensor):
    return tensor * 2
def clamp_gradients(parameters: List[Tensor]):
    for each in parameters:
        gradient = each.grad
        if gradient is not None:
            gradient.clamp_(-0.01, 0.01)
""")
EXTENSION = """
double size_first(at::Tensor t) { int n = t.size(0); return t.data_ptr<float>()[n - 1]; }
double pointer_only(at::Tensor t) { return t.const_data_ptr<float>()[0]; }
double untyped(at::Tensor t) { return *static_cast<const float*>(t.const_data_ptr()); }
"""
NO_MEMORY = r"flush\(\) first|data is not allocated|incompatible tensor type"


def _moved(tensor):
    other = torch.zeros(())
    other.data = tensor
    return other.clone()


def _as_gradient(tensor):
    other = torch.zeros(tensor.shape)
    other.grad = tensor
    return other.grad.clone()


def _gathered(tensor):
    with bucketline.Communicator(timeout=60) as comm:
        comm.all_gather(both := torch.empty(dist.get_world_size() * tensor.numel()), [tensor])
    return both


READS = [
    *(SCRIPT.doubled, _moved, _as_gradient, _gathered, torch.tensor, copy.deepcopy),
    lambda tensor: from_dlpack(to_dlpack(tensor)).clone(),
    lambda tensor: torch.as_tensor(tensor, dtype=torch.float64),
    lambda tensor: nn.Parameter(tensor if tensor.requires_grad else tensor.detach()).clone(),
    lambda tensor: pickle.loads(pickle.dumps(tensor)),
    lambda tensor: torch.tensor(tensor.tolist()),
]


def _or_after_the_cure(ddp, read, gradient):
    """A gradient on its way has no memory that a pointer could lead to."""
    try:
        return read(gradient)
    except RuntimeError as error:
        if not re.search(NO_MEMORY, str(error)):
            raise
        # Torch's builds without CUDA never let `x.data` take a placeholder.
        if "incompatible" in str(error):
            return read(gradient.detach())
    bucketline.state_of(ddp).flush()
    return read(gradient)


def _reading(ddp, read):
    weight = ddp.module.middle.weight
    optimizer, seen = sgd(ddp.parameters()), []
    for step in range(7):
        loss_of(ddp, step).backward()
        if step == 3:
            seen.append(_or_after_the_cure(ddp, read, weight.grad))
        optimizer.step()
        if step > 3:
            assert not ddp._comm_hooks or pending(ddp) == 6
            momentum = optimizer.state[weight]["momentum_buffer"]
            if step == 6:
                seen.append(_or_after_the_cure(ddp, read, weight.grad))
            else:
                seen.append(read(weight if step == 4 else momentum))
        optimizer.zero_grad()
        seen = [torch.as_tensor(each).detach() for each in seen]  # a graph would hold the weight
    return seen


def _each_read(reads):
    for read in reads:
        like_stock(functools.partial(_reading, read=read), Mlp, shares=(1,), deferred_steps=0)


def _clipping_in_torchscript(ddp):
    optimizer, kept = sgd(ddp.parameters()), list(ddp.parameters())
    for step in range(8):
        loss_of(ddp, step).backward()
        if step % 2:
            SCRIPT.clamp_gradients(kept)
        optimizer.step()
        if step % 4 == 2:
            SCRIPT.clamp_gradients(kept)
        else:
            optimizer.zero_grad()


class _FromAList(Mlp):
    def __init__(self):
        super().__init__()
        self.kept = [self.last.weight]

    def forward(self, x):
        return SCRIPT.doubled(self.kept[0]).mean() * super().forward(x)


def _with_a_traced_twin(ddp):
    """It holds the parameters' C++ tensors, and never their Python objects."""
    traced = torch.jit.trace(ddp.module.first, batch(0))
    return usual_loop(ddp, after_step=lambda *_: traced(batch(99)).detach())


def _reading_in_a_late_callback(ddp):
    """Autograd runs it after DDP's callback, and before the hook's second."""
    optimizer, seen = sgd(ddp.parameters()), []

    def read():
        seen.append(ddp.module.middle.weight.grad.clone())

    for step in range(6):
        inputs = batch(step).requires_grad_()
        inputs.register_hook(
            lambda _: torch.autograd.Variable._execution_engine.queue_callback(read)
        )
        ddp(inputs * 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return seen


def _reading_a_stashed_gradient(ddp):
    """Once the next backward pass has begun, it has memory without any cure."""
    optimizer, stashed, seen = sgd(ddp.parameters()), [], []
    for step in range(6):
        loss_of(ddp, step).backward()
        seen += [from_dlpack(to_dlpack(each)).clone() for each in stashed]
        stashed.append(ddp.module.middle.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return seen


def _all():
    _each_read(READS)
    like_stock(_reading_a_stashed_gradient, Mlp, shares=(1,), deferred_steps=3)
    like_stock(_clipping_in_torchscript, Mlp, shares=(1,), deferred_steps=1)
    like_stock(usual_loop, _FromAList, shares=(1,))
    if hasattr(torch.jit, "trace"):  # torch 2.16 lacks it
        like_stock(_with_a_traced_twin, Mlp, shares=(1,), deferred_steps=STEPS // 2)
    like_stock(_reading_in_a_late_callback, Mlp, shares=(1,), deferred_steps=0)


def test_weights_gradients_and_state_are_never_read_early():
    run_ranks(2, _all)


def _extension(folder):
    names = re.findall(r"double (\w+)\(", EXTENSION)
    module = cpp_extension.load_inline(
        "reads", EXTENSION, functions=names, build_directory=folder, extra_cflags=["-O0"]
    )
    return [getattr(module, name) for name in names]


def _reading_in_cpp(folder):
    _each_read(_extension(folder))


@pytest.mark.slow
def test_a_cpp_extension(tmp_path):
    _extension(str(tmp_path))
    run_ranks(2, _reading_in_cpp, str(tmp_path))
