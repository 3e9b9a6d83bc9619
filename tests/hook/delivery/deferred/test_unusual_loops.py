"""Models and optimizers for which an update in pieces, or inside forward, could go wrong."""

import functools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import bucketline
from hook.deferring import STEPS, deferring, like_stock, pending, sgd, usual_loop, write_plan
from hook.harness import ONE_BUCKET_EACH, Mlp, assert_close, batch, loss_of, seeded, weights
from ordering import meet
from ranks import run_ranks


def _report(ddp):
    return str(bucketline.state_of(ddp).report())


class _Normalized(optim.SGD):
    """Its step depends on all gradients together."""

    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        self.param_groups[0]["lr"] = 0.01 / sum(each.grad.abs().mean() for each in parameters)
        return super().step(closure)


def _with_a_step_hook(parameters):
    optimizer = sgd(parameters)

    def clamp(*_):
        for each in parameters:
            each.data.clamp_(-0.3, 0.3)

    optimizer.register_step_pre_hook(clamp)
    return optimizer


def _lbfgs(ddp):
    optimizer = optim.LBFGS(ddp.parameters(), lr=0.1, max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(ddp, 0)
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


def _whole_steps():
    causes = {_Normalized: "_Normalized, which is not known", _with_a_step_hook: "a hook before"}
    for make, cause in causes.items():
        run = functools.partial(usual_loop, make_optimizer=make)
        ddp, counts = like_stock(run, Mlp, deferred_steps=0)
        assert not any(counts)
        assert cause in _report(ddp)
    assert not any(like_stock(_lbfgs, Mlp, deferred_steps=0)[1])


class _Scripted(Mlp):
    def __init__(self):
        super().__init__()
        if hasattr(torch.jit, "script"):  # torch 2.16 lacks it
            self.middle = torch.jit.script(self.middle)


class _Product(torch.autograd.Function):
    """Reads its weight as a C++ extension would."""

    @staticmethod
    def forward(context, x, weight):
        with torch._C.DisableTorchFunction():
            context.save_for_backward(x, weight)
            return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient


class _WithFunction(Mlp):
    """One weight comes from the module, and the other from a list that no guard can see."""

    def __init__(self):
        super().__init__()
        self.asked, self.listed = (nn.Parameter(torch.randn(8, 8) / 3) for _ in range(2))
        self.kept = [self.listed]

    def forward(self, x):
        return super().forward(_Product.apply(_Product.apply(x, self.asked), self.kept[0]))


class _Checkpointed(Mlp):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class _Shuffled(nn.Module):
    """Its layers run in another order in every step."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for at in range(3):
            x = self.layers[(at + self.calls) % 3](x).tanh()
        return x


class _Normed(Mlp):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(self.first, nn.BatchNorm1d(16))
        nn.utils.parametrizations.weight_norm(self.middle)


def _models():
    for model in (_Scripted, _WithFunction, _Checkpointed, _Shuffled, _Normed):
        like_stock(usual_loop, model, shares=(1,))


def _evaluating_under(ddp, context):
    """The update then runs inside a forward pass with `context` in force."""
    inputs = batch(99)

    def after_step(step, optimizer):
        # Adam then makes its state anew in an update that comes late.
        if step % 4 == 0:
            optimizer.state.clear()
        with context():
            return ddp.module(inputs).float().detach().clone() if step % 2 else None

    return usual_loop(ddp, functools.partial(optim.Adam, lr=0.01, eps=1e-4), after_step)


def _under_one_autocast(ddp):
    """Autocast keeps its casts of the weights for as long as it is in force."""
    optimizer = sgd(ddp.parameters())
    with torch.autocast("cpu"):
        for step in range(STEPS):
            loss_of(ddp, step).backward()
            optimizer.step()
            optimizer.zero_grad()


def _contexts():
    contexts = [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
    for context in contexts:
        run = functools.partial(_evaluating_under, context=context)
        close = functools.partial(torch.testing.assert_close, rtol=0.02, atol=0.01)
        like_stock(run, Mlp, shares=(1,), deferred_steps=3, close=close)
    like_stock(_under_one_autocast, Mlp, deferred_steps=0)


def _wrapped_hook(folder):
    def halving(state, bucket):
        return bucketline.comm_hook(state, bucket).then(lambda done: done.value().div_(2))

    def halving_stock(_, bucket):
        work = dist.all_reduce(bucket.buffer().div_(2 * dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    plan = write_plan(Mlp(), folder / f"plan {dist.get_rank()}.json")
    state = bucketline.HookState(overlap_forward=True, plan=plan)
    results = []
    for pair in ((state, halving), (None, halving_stock)):
        ddp = DistributedDataParallel(seeded(Mlp), bucket_cap_mb=ONE_BUCKET_EACH)
        ddp.register_comm_hook(*pair)
        results.append((usual_loop(ddp), weights(ddp)))
        assert not pair[0] or "off, because a hook around" in _report(ddp)
    assert_close(*results)


def _all(folder):
    _whole_steps()
    _models()
    _contexts()
    _wrapped_hook(folder)


def test_unusual_optimizers_models_and_contexts(tmp_path):
    run_ranks(2, _all, tmp_path)


def _compiled():
    def whole(ddp):
        compiled = torch.compile(ddp, backend="eager")
        return usual_loop(ddp, loss=lambda _, step: loss_of(compiled, step))

    def on_one_rank_from_step_8(ddp):
        def loss(ddp, step):
            if step == 8 and dist.get_rank() == 1:
                ddp.module.compile(backend="eager")
            return loss_of(ddp, step)

        return usual_loop(ddp, loss=loss)

    def the_optimizer(ddp):
        optimizer = sgd(ddp.parameters())
        step_once = torch.compile(optimizer.step, backend="eager")
        for step in range(STEPS):
            loss_of(ddp, step).backward()
            step_once()
            optimizer.zero_grad()

    cases = [(whole, 0, "torch.compile"), (on_one_rank_from_step_8, 5, "torch.compile")]
    for run, steps, cause in [*cases, (the_optimizer, 0, "")]:
        torch.compiler.reset()
        ddp, _ = like_stock(run, Mlp, deferred_steps=steps)
        assert f"off, because {cause}" in _report(ddp)


def test_torch_compile():
    run_ranks(2, _compiled)


def _killed():
    """Rank 1 dies between its reduce-scatters and its all-gathers."""
    ddp = deferring(seeded(Mlp), shares=(1,))
    state, optimizer = bucketline.state_of(ddp), sgd(ddp.parameters())
    usual_loop(ddp, lambda _: optimizer)
    if dist.get_rank() == 1:
        state._hook._sender.gather = lambda *_: []
    loss_of(ddp, 0).backward()
    optimizer.step()
    assert pending(ddp)
    meet()
    if dist.get_rank() == 1:
        time.sleep(0.3)  # so that the others are likely to be waiting in their forward pass
        os.kill(os.getpid(), signal.SIGKILL)
    with (
        pytest.warns(UserWarning, match="update is missing from 6 parameters"),
        pytest.raises(bucketline.PeerError, match="rank 1") as caught,
    ):
        loss_of(ddp, 1)
    assert {type(each) for each in ddp.parameters()} == {nn.Parameter}
    assert all(each.isfinite().all() for each in ddp.state_dict().values())
    state.close()
    return caught.value.ranks


def test_a_failure_while_gradients_travel_names_the_rank():
    assert run_ranks(3, _killed, victims=(1,)) == [(1,), None, (1,)]


@pytest.mark.parametrize(
    ("options", "cure"),
    [({"staleness": 1}, "leave out staleness"), ({"algorithm": "chain"}, "two halves: auto")],
)
def test_options_that_cannot_be_combined_with_it(options, cure):
    with pytest.raises(ValueError, match=cure):
        bucketline.HookState(overlap_forward=True, **options)
