"""Whatever the user's code does between two steps, it sees what it would see under stock DDP."""

import copy
import functools
import io
import os
import pickle
import random
import tempfile
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.dlpack import from_dlpack, to_dlpack

import bucketline
from hook.deferring import STEPS, Tied, like_stock, pending, sgd, usual_loop
from hook.harness import (
    Mlp,
    assert_same_on_all_ranks,
    batch,
    gradients,
    loss_of,
    on_2_and_3_ranks,
    weights,
)
from ranks import run_ranks


def _saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _copy_of_the_model(copied):
    assert {type(each) for each in copied.parameters()} == {nn.Parameter}
    assert {type(each._parameters) for each in copied.modules()} == {dict}
    return weights(copied)


def _evaluated(mode, model):
    with mode():
        return model(batch(99)).float().clone()


def _in_a_thread(read):
    results = []
    thread = threading.Thread(target=lambda: results.append(read()))
    thread.start()
    thread.join()
    return results


def _in_a_child(read):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, pickle.dumps(read()))
        os._exit(0)
    os.waitpid(child, 0)
    os.close(writer)
    with os.fdopen(reader, "rb") as file:
        return pickle.load(file)


def _moved_by_data(parameter):
    other = torch.zeros(())
    other.data = parameter
    return other.clone()


def _momenta(state):
    return [each["momentum_buffer"].clone() for each in state.values() if each]


def _printed(parameter):
    assert repr(parameter).startswith("Parameter containing")
    return torch.tensor(parameter.tolist())


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return from_dlpack(to_dlpack(x)) * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


# One rank may do these alone. Each gets the model, one of its layers and the optimizer.
READS = [
    lambda model, layer, _: gradients(model),
    lambda model, layer, _: None if layer.bias.grad is None else layer.bias.grad.numpy().copy(),
    lambda model, layer, _: [each.data.clone() for each in layer.parameters()],
    lambda model, layer, _: torch.stack(torch._foreach_norm(list(model.parameters()))).detach(),
    lambda model, layer, _: nn.utils.parameters_to_vector(model.parameters()).detach(),
    lambda model, layer, _: [torch.tensor(each) for each in model.parameters()],
    lambda model, layer, _: torch.as_tensor(layer.weight, dtype=torch.float64).detach(),
    lambda model, layer, _: _moved_by_data(next(layer.parameters())),
    lambda model, layer, _: _Doubled.apply(layer.weight).detach(),
    lambda model, layer, optimizer: _printed(optimizer.param_groups[0]["params"][2]),
    lambda model, layer, optimizer: [
        each.sum().item() for each in optimizer.param_groups[0]["params"]
    ],
    lambda model, layer, _: _saved(model.state_dict()),
    lambda model, layer, _: _copy_of_the_model(copy.deepcopy(model)),
    lambda model, layer, _: _copy_of_the_model(_saved(model)),
    lambda model, layer, _: _evaluated(torch.no_grad, model),
    lambda model, layer, _: _evaluated(torch.inference_mode, model),
    lambda model, layer, _: _in_a_thread(lambda: weights(layer)),
    lambda model, layer, optimizer: [*map(_momenta, [optimizer.state_dict()["state"]])],
    lambda model, layer, optimizer: optimizer.state[layer.bias].get("momentum_buffer", 0) * 1,
    lambda model, layer, optimizer: _momenta(copy.deepcopy(optimizer).state_dict()["state"]),
]


def _scale_gradient(model, layer, optimizer):
    if layer.weight.grad is not None:
        layer.weight.grad.mul_(0.5)


def _replace_gradient(model, layer, optimizer):
    layer.bias.grad = torch.full_like(layer.bias, 0.01)


def _drop_gradient(model, layer, optimizer):
    layer.bias.grad = None


def _decay(model, layer, optimizer):
    with torch.no_grad():
        next(layer.parameters()).mul_(0.9)


def _replace_data(model, layer, optimizer):
    weight = next(layer.parameters())
    weight.data = torch.full_like(weight, 0.05)


def _change_learning_rate(model, layer, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.9


def _damp_momentum(model, layer, optimizer):
    for each in optimizer.state[layer.weight].values():
        each.mul_(0.5)


def _clamp_gradients(model, layer, optimizer):
    # torch refuses parameters of which none has a gradient.
    other = nn.Parameter(torch.zeros(1))
    other.grad = torch.zeros(1)
    nn.utils.clip_grad_value_([other, *layer.parameters()], 0.01)


def _reload(model, layer, optimizer):
    model.load_state_dict(_saved(model.state_dict()))
    optimizer.load_state_dict(_saved(optimizer.state_dict()))


# All ranks do these.
WRITES = [
    *(_scale_gradient, _replace_gradient, _drop_gradient, _decay, _replace_data),
    *(_change_learning_rate, _damp_momentum, _reload, _clamp_gradients),
    lambda model, layer, _: layer.zero_grad(set_to_none=False),
    lambda model, layer, _: nn.utils.clip_grad_norm_(layer.parameters(), 0.05),
    lambda model, layer, _: nn.utils.clip_grad_norm_(model.parameters(), 0.05, torch.inf),
    lambda model, layer, optimizer: optimizer.step(),
]


def _at_random(ddp, seed):
    """Every rank draws the same actions, and each read has its own set of ranks."""
    draw, model = random.Random(seed), ddp.module
    optimizer, seen = sgd(ddp.parameters()), []
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]

    def interfere():
        while draw.random() < 0.3:
            action, layer = draw.choice(READS + WRITES), draw.choice(layers)
            readers = [draw.random() < 0.5 for _ in range(dist.get_world_size())]
            if action in WRITES or readers[dist.get_rank()]:
                seen.append(action(model, layer, optimizer))

    for step in range(STEPS):
        loss_of(ddp, step).backward()
        interfere()
        seen.append(nn.utils.clip_grad_norm_(ddp.parameters(), 0.1))
        interfere()
        optimizer.step()
        interfere()
        optimizer.zero_grad(set_to_none=draw.random() < 0.7)
        interfere()
    return seen


def _random_loops(seeds):
    deferred = 0
    for seed in seeds:
        run = functools.partial(_at_random, seed=seed)
        ddp = {"gradient_as_bucket_view": seed % 2 == 1}
        try:
            deferred += sum(map(bool, like_stock(run, Mlp, ddp=ddp, deferred_steps=0)[1]))
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error
    assert deferred > len(seeds) * STEPS / 5


@on_2_and_3_ranks
def test_random_reads_and_writes(ranks):
    count = int(os.environ.get("BUCKETLINE_SEEDS", "12"))
    run_ranks(ranks, _random_loops, range(ranks * count, (ranks + 1) * count))


def _each_in_turn(ddp, actions):
    """After a step, so that each action meets pending updates."""
    model, turns = ddp.module, iter(actions)

    def after_step(step, optimizer):
        if step >= 2 and (action := next(turns, None)):
            assert not ddp._comm_hooks or pending(ddp), bucketline.state_of(ddp).report()
            return action(model, model.first, optimizer)
        return None

    return usual_loop(ddp, after_step=after_step)


def _keeping_an_average(ddp):
    average = optim.swa_utils.AveragedModel(ddp.module)

    def after_step(step, _):
        if dist.get_rank() == 0 and step % 3 == 0:
            average.update_parameters(ddp.module)

    usual_loop(ddp, after_step=after_step)
    return weights(average)


def _peeking_before_clipping(ddp):
    optimizer = sgd(ddp.parameters())
    for step in range(STEPS):
        loss_of(ddp, step).backward()
        if step % dist.get_world_size() == dist.get_rank():
            gradients(ddp)
        assert_same_on_all_ranks(nn.utils.clip_grad_norm_(ddp.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()


def _rolling_back(ddp):
    """Loading must not be followed by half of the step that it undoes."""
    saved = []

    def after_step(step, optimizer):
        if step == 5:
            saved.extend(_saved([ddp.state_dict(), optimizer.state_dict()]))
        if step in (9, 14):
            pairs = list(zip((ddp, optimizer), saved, strict=True))
            for target, state in pairs if step == 9 else reversed(pairs):
                target.load_state_dict(copy.deepcopy(state))

    usual_loop(ddp, after_step=after_step)


def _chosen_actions():
    in_a_child = [lambda model, layer, _: _in_a_child(lambda: layer.bias.tolist())]
    for actions in (READS[:10], READS[10:] + in_a_child, WRITES):
        like_stock(
            functools.partial(_each_in_turn, actions=actions), Mlp, shares=(1,), deferred_steps=2
        )
    like_stock(_keeping_an_average, deferred_steps=8)
    like_stock(_peeking_before_clipping, deferred_steps=4)
    like_stock(_rolling_back, deferred_steps=12)


def test_each_read_and_write_while_updates_are_pending():
    run_ranks(3, _chosen_actions)


# Each is made once, and then shows the weights without asking anybody.
ALIASES = [
    lambda model, _: model.state_dict()["middle.weight"],
    lambda model, _: model.middle.weight.data,
    lambda model, _: model.middle.weight.t(),
    lambda model, _: model.middle.weight.detach().numpy(),
    lambda model, _: from_dlpack(to_dlpack(model.middle.weight)),
    lambda model, optimizer: optimizer.state[model.middle.weight]["momentum_buffer"],
    lambda model, optimizer: optimizer.state_dict()["state"][2]["momentum_buffer"],
]


def _keeping(ddp, make_alias):
    kept = []

    def after_step(step, optimizer):
        if step == 6:
            kept.append(make_alias(ddp.module, optimizer))
        return [torch.as_tensor(each).detach().clone() for each in kept]

    return usual_loop(ddp, after_step=after_step)


def _keeping_gradients(ddp, view):
    optimizer, kept, seen = sgd(ddp.parameters()), [], []
    for step in range(STEPS):
        loss_of(ddp, step).backward()
        seen.append([each.clone() for each in kept])
        if step == 6:
            kept.append(view(ddp.module.middle.weight.grad))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return seen


def _made_from_numpy(ddp, is_mapped):
    """No use count shows the array."""
    array = ddp.module.middle.weight.detach().numpy().copy()
    if is_mapped:
        with tempfile.NamedTemporaryFile() as file:
            array.tofile(file.name)
            array = np.memmap(file.name, array.dtype, "c", shape=array.shape)
    ddp.module.middle.weight.data = torch.from_numpy(array)
    return usual_loop(ddp, after_step=lambda *_: torch.tensor(array))


def _aliases():
    for is_mapped in (False, True):
        like_stock(functools.partial(_made_from_numpy, is_mapped=is_mapped), Mlp, shares=(1,))
    for make in ALIASES:
        # The first layer's update still waits, since no alias shows it.
        like_stock(functools.partial(_keeping, make_alias=make), Mlp, shares=(1,), deferred_steps=4)
    for are_views in (False, True):
        for view in (lambda gradient: gradient, torch.Tensor.t):
            run = functools.partial(_keeping_gradients, view=view)
            ddp = {"gradient_as_bucket_view": are_views}
            like_stock(run, Mlp, ddp=ddp, shares=(1,), deferred_steps=4)


def test_aliases_show_the_latest_values():
    run_ranks(2, _aliases)


def _flushing():
    def run(ddp):
        usual_loop(ddp)
        if ddp._comm_hooks and dist.get_rank() == 0:
            assert pending(ddp)
            bucketline.state_of(ddp).flush()
            assert not pending(ddp)
            assert {type(each) for each in ddp.parameters()} == {nn.Parameter}

    like_stock(run, Tied)


def test_one_rank_alone_can_flush():
    run_ranks(2, _flushing)
