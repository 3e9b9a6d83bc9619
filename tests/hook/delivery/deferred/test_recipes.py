"""Training recipes as users write them. Each must give stock DDP's result."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from hook.deferring import deferring, like_stock, sgd
from hook.harness import Mlp, assert_close, batch, loss_of, seeded, weights
from ranks import run_ranks

STEPS = 6
adamw = functools.partial(optim.AdamW, lr=0.01, eps=1e-4)


def _train(ddp, before_step=lambda _: None, after_step=lambda _: None, optimizer=None):
    optimizer, seen = optimizer or adamw(ddp.parameters()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(ddp, step).backward()
        seen.append(before_step(step))
        optimizer.step()
        seen.append(after_step(step))
    return seen


def _sharpness_aware(ddp):
    def ascend(step):
        norm = torch.norm(torch.stack([each.grad.norm(p=2) for each in ddp.parameters()]))
        old = [each.data.clone() for each in ddp.parameters()]
        with torch.no_grad():
            for each in ddp.parameters():
                each.add_(each.grad * (0.05 / norm))
        ddp.zero_grad()
        loss_of(ddp, step).backward()
        for each, value in zip(ddp.parameters(), old, strict=True):
            each.data = value

    return _train(ddp, ascend)


def _stashing_gradients(ddp):
    """As multi-task methods do. The first gradients outlive the second backward pass."""

    def combine(step):
        first = [each.grad for each in ddp.parameters()]
        ddp.zero_grad()
        loss_of(ddp, 50 + step).backward()
        for each, gradient in zip(ddp.parameters(), first, strict=True):
            each.grad = gradient if step % 2 else each.grad + gradient
        if step == 3:
            loss_of(ddp, 70).backward()
        return nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)

    return _train(ddp, combine)


def _clipping_by_hand(ddp):
    def clip(step):
        if step % 2:
            norm = nn.utils.get_total_norm([each.grad for each in ddp.parameters()])
            nn.utils.clip_grads_with_norm_(ddp.parameters(), 0.1, norm)
            return norm
        for each in ddp.parameters():
            each.grad.mul_(0.5)
            each.grad /= 3
            each.grad.data.clamp_(-0.01, 0.01)
            dist.all_reduce(each.grad)
        return nn.utils.clip_grad_norm_(ddp.parameters(), 0.1, error_if_nonfinite=True)

    return _train(ddp, clip)


def _without_an_optimizer(ddp):
    for step in range(STEPS):
        ddp.forward(batch(step)).square().mean().backward()
        with torch.no_grad():
            for each in ddp.parameters():
                each -= 0.1 * each.grad
                each.grad.zero_()


def _gradient_penalty(ddp):
    optimizer = adamw(ddp.parameters())
    for step in range(STEPS):
        output = ddp(inputs := batch(step).requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        (output.square().mean() + slope.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def _keeping_gradients_in_hooks(ddp):
    kept = {}
    for name, each in ddp.named_parameters():
        each.register_post_accumulate_grad_hook(lambda p, name=name: kept.update({name: p.grad}))
    return _train(ddp, after_step=lambda step: step % 2 and copy.deepcopy(kept))


def _growing_the_optimizer(ddp):
    first, *others = ddp.parameters()
    optimizer = adamw(others)

    def grow(step):
        first.grad = None
        if step == 2:
            optimizer.add_param_group({"params": [first], "lr": 0.1})

    return _train(ddp, after_step=grow, optimizer=optimizer)


def _sharded_optimizer(ddp):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return _train(ddp, optimizer=ZeroRedundancyOptimizer(ddp.parameters(), optim.Adam, eps=1e-4))


def _distributed_checkpoints(ddp):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    optimizer = adamw(ddp.parameters())

    def reload(step):
        if step % 2:
            model, state = copy.deepcopy(get_state_dict(ddp, optimizer))
            set_state_dict(ddp, optimizer, model_state_dict=model, optim_state_dict=state)

    return _train(ddp, after_step=reload, optimizer=optimizer)


def _inspecting(ddp):
    model = ddp.module

    def inspect(step):
        if step == 2:
            call = functools.partial(torch.func.functional_call, model, args=batch(9))
            slopes = torch.func.grad(lambda own: call(own).sum())(dict(model.named_parameters()))
            return [each.detach() for each in slopes.values()]
        if step == 3:
            return torch.vmap(model)(batch(9)).detach()
        with FlopCounterMode(display=False) as counter:
            model(batch(9))
        return counter.get_total_flops()

    return _train(ddp, after_step=inspect)


class _Odd(Mlp):
    def __init__(self):
        super().__init__()
        self.middle = nn.utils.spectral_norm(self.middle)
        self.scale, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(0))
        self.phase = nn.Parameter(torch.ones(4, dtype=torch.complex64))
        self.half_bias = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))

    def forward(self, x):
        return (
            super().forward(x) * self.scale * self.phase.abs() + self.empty.sum() + self.half_bias
        )


def _adversarial(wrap):
    generator, critic = wrap(seeded(lambda: nn.Linear(8, 8))), wrap(seeded(Mlp))
    own, critics = adamw(generator.parameters()), sgd(critic.parameters())
    for step in range(STEPS):
        fake = generator(batch(step))
        critics.zero_grad()
        (critic(fake.detach()).mean() - critic(batch(step + 9)).mean()).backward()
        critics.step()
        for each in critic.parameters() if step % 2 else ():
            each.data.clamp_(-0.2, 0.2)
        own.zero_grad()
        (-critic(fake).mean()).backward()
        nn.utils.clip_grad_norm_(generator.parameters(), 0.1)
        own.step()
    return weights(generator), weights(critic)


def _each(recipes):
    for are_views in (False, True):
        ddp = {"gradient_as_bucket_view": are_views}
        for recipe in recipes:
            like_stock(recipe, Mlp, ddp=ddp, shares=(1,), deferred_steps=0)


def _all():
    _each([_sharpness_aware, _stashing_gradients, _clipping_by_hand, _without_an_optimizer])
    _each([_gradient_penalty, _keeping_gradients_in_hooks, _growing_the_optimizer, _inspecting])
    like_stock(_train, _Odd, shares=(1,), deferred_steps=2)
    ours = functools.partial(deferring, shares=(1,))
    assert_close(_adversarial(ours), _adversarial(DistributedDataParallel))


def test_recipes_train_like_stock_ddp():
    run_ranks(2, _all)


@pytest.mark.slow
def test_torchs_sharded_optimizer_and_checkpoints():
    run_ranks(2, _each, [_sharded_optimizer, _distributed_checkpoints])
