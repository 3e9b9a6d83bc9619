"""What a call does beside its result: to its Work, its inputs, autograd and torch's transforms."""

import contextlib
import threading
import time

import numpy
import torch
import torch.distributed as dist
from backend_calls import after, neighbours, several, whole
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Op = dist.ReduceOp
LATER = {"async_op": True}


class Image(torch.Tensor):
    pass


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.heard.append(func.namespace)
        return func(*args, **(kwargs or {}))


def every_call(output=whole, input=whole):
    """Each name has a function, the tensors that it overwrites, and those that it only reads."""
    group, size, is_root = dist.group.WORLD, dist.get_world_size(), dist.get_rank() == 0
    before, following = neighbours()

    def each(make):
        return [make(2) for _ in range(size)]

    def shift(received, sent):
        works = dist.irecv(received, before), dist.isend(sent, following)
        works[1].wait()
        return works[0]

    def gather(shares, own):
        return dist.gather(own, shares if is_root else None, 0, **LATER)

    def scatter(own, shares):
        return dist.scatter(own, shares if is_root else None, 0, **LATER)

    return {
        "all_reduce": (lambda tensor: dist.all_reduce(tensor, **LATER), output(2)),
        "broadcast": (lambda tensor: dist.broadcast(tensor, 1, **LATER), output(2)),
        "all_reduce_coalesced": (group.allreduce_coalesced, [output(2), output(3)]),
        "all_gather": (lambda *both: dist.all_gather(*both, **LATER), each(output), input(2)),
        "all_gather_single": (group._allgather_base, output(2 * size), input(2)),
        "all_gather_coalesced": (
            group.allgather_coalesced,
            [[x] for x in each(output)],
            [input(2)],
        ),
        "all_gather_single_coalesced": (
            group.allgather_into_tensor_coalesced,
            [output(size), output(2 * size)],
            [input(1), input(2)],
        ),
        "reduce_scatter": (
            lambda *both: dist.reduce_scatter(*both, **LATER),
            output(2),
            each(input),
        ),
        "reduce_scatter_single": (
            lambda *both: dist.reduce_scatter_tensor(*both, **LATER),
            output(2),
            input(2 * size),
        ),
        "reduce_scatter_single_coalesced": (
            group.reduce_scatter_tensor_coalesced,
            [output(1), output(2)],
            [input(size), input(2 * size)],
        ),
        "gather": (gather, each(output), input(2)),
        "scatter": (scatter, output(2), each(input)),
        "all_to_all_single": (
            lambda *both: dist.all_to_all_single(*both, **LATER),
            output(size),
            input(size),
        ),
        "recv": (shift, output(2), input(2)),
    }


def every_way(observe, ways=("plain", "subclass", "mode")):
    """Makes every call plainly, on a subclass, and under a dispatch mode."""
    results = {}
    for way in ways:
        make = (lambda count: whole(count).as_subclass(Image)) if way == "subclass" else whole
        for name, (call, *tensors) in every_call(make, make).items():
            with Listener() if way == "mode" else contextlib.nullcontext():
                work = call(*tensors)
            work.wait()
            results[way, name] = observe(name, work, tensors)
    return results


def plain(tensors):
    return [each.as_subclass(torch.Tensor) for each in tree_leaves(tensors)]


def raised_versions(name, work, tensors):
    return [int(tensor._version > 0) for tensor in tree_leaves(tensors)]


def use_version_counters():
    """Under a mode, Gloo forgets most of them."""
    return every_way(raised_versions, ["plain", "subclass"])


def use_polling_results_and_futures():
    def observe(name, work, tensors):
        if "reduce_scatter" in name:  # Gloo's Work has nothing but `wait`
            return plain(tensors)
        if name == "recv":
            return [plain(tensors), work.is_completed(), work._source_rank()]
        value = work.get_future().wait()
        result = value if name.startswith("all_gather") and "coalesced" in name else work.result()
        nesting = [isinstance(each, list) for each in value]
        return [plain(tensors), work.is_completed(), plain(value), nesting, plain(result)]

    return every_way(observe)


def use_a_mode_that_hears_each_call_and_nothing_else():
    results = {}
    for name, (call, *tensors) in every_call().items():
        with Listener() as listener:
            work = call(*tensors)
        work.wait()
        results[name] = listener.heard.count("c10d")
    return results


def use_polling_without_a_wait():
    works = [dist.group.WORLD.allreduce([whole(3)]), dist.group.WORLD.broadcast(whole(3), 1)]
    with Listener():
        works.append(dist.all_reduce(whole(3), **LATER))
    deadline = time.monotonic() + 60
    while not all(work.is_completed() for work in works):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return [work.result() for work in works]


def use_a_receive_from_any_source_under_a_mode():
    before, following = neighbours()
    work = dist.isend(whole(1), following)
    with Listener():
        source = dist.recv(whole(1).as_subclass(Image))
    work.wait()
    return source == before


@contextlib.contextmanager
def rank_0_first():
    """No collective that rank 0 starts in here can end before it has left."""
    others = range(1, dist.get_world_size())
    if dist.get_rank() != 0:
        dist.recv(torch.zeros(1), 0, tag=77)
    yield
    for rank in others if dist.get_rank() == 0 else ():
        dist.send(torch.zeros(1), rank, tag=77)


def use_inputs_again_once_a_reduce_scatter_has_returned():
    calls = [each for name, each in every_call().items() if "reduce_scatter" in name]
    with rank_0_first():
        works = [call(outputs, inputs) for call, outputs, inputs in calls]
        source = whole(dist.get_world_size())
        pending = functional.reduce_scatter_tensor(source, "sum", 0, dist.group.WORLD)
        for tensor in tree_leaves([source, [inputs for _, _, inputs in calls]]):
            tensor.fill_(-100)
    for work in works:
        work.wait()
    return [pending + 0, [outputs for _, outputs, _ in calls]]


def use_lists_again_once_a_call_has_returned():
    outputs = several(2)
    with rank_0_first():
        work = dist.all_gather(outputs, whole(2), **LATER)
        outputs.clear()
    return work.get_future().wait()


def use_callbacks_that_have_run_when_the_wait_returns():
    seen = []

    def note(future):
        time.sleep(0.02)
        seen.append(future.value()[0].clone())

    with rank_0_first():
        work = dist.all_reduce(whole(3), **LATER)
        work.get_future().then(note)
    work.wait()
    return [list(seen), work.get_future().done()]


def use_a_callback_that_waits_for_a_later_future():
    with rank_0_first():
        first, second = (dist.all_reduce(whole(3), **LATER).get_future() for _ in range(2))
        total = first.then(lambda done: done.value()[0] + second.wait()[0])
    return total.wait()


def use_a_callback_that_waits_for_the_caller():
    released = threading.Event()
    with rank_0_first():
        first, second = (dist.all_reduce(whole(3), **LATER) for _ in range(2))
        if dist.get_rank() == 0:
            first.get_future().then(lambda _: released.wait())
        future = second.get_future()
    second.wait()
    released.set()
    first.wait()
    return future.value()


def use_negated_inputs():
    """Gloo's scatter forgets the sign."""
    results = {}
    for name, (call, *tensors) in every_call(input=lambda n: torch._neg_view(whole(n))).items():
        if name != "scatter":
            call(*tensors).wait()
            results[name] = tensors[0]
    return results


def use_arguments_that_torch_converts():
    group, size, (before, following) = dist.group.WORLD, dist.get_world_size(), neighbours()
    results = []
    for ones in (
        numpy.ones(size, int),
        [numpy.int32(1)] * size,
        list(torch.ones(size).long()),
        (1,) * size,
    ):
        results.append(after(dist.all_to_all_single, whole(size), whole(size), ones, ones))
    for convert in (numpy.int64, torch.tensor):
        work = group.send((whole(2),), convert(following), convert(3))
        results.append(whole(2))
        group.recv(results[-1:], srcRank=convert(before), tag=convert(3)).wait(5.0)
        work.wait(timeout=5.0)
        results.append(after(dist.broadcast, whole(2), group_src=convert(1)))
    results.append(after(dist.all_reduce, whole(2), Op(Op.MAX), async_op=0))
    group.reduce(tensor=results[0], root=True, op=Op.MIN, timeout=60.0).wait()
    group.allreduce(tensors=[results[1]], opts=dist.AllreduceOptions()).wait()
    group.monitored_barrier(60.0)
    group.set_timeout(120.0)
    return results[dist.get_rank() != 1 :]


def summed_twice(x):
    return after(dist.all_reduce, x * 2) + 1


def use_transforms():
    x = whole(3)
    return [
        torch.func.grad(lambda x: summed_twice(x).square().sum())(x),
        torch.func.jvp(summed_twice, (x,), (x,)),
        torch.func.functionalize(summed_twice)(x),
        after(dist.all_reduce, torch.ones(2, device="meta")).shape,
    ]


def use_a_wait_on_the_boxed_work():
    tensor = whole(3)
    with rank_0_first():
        boxed = dist.all_reduce(tensor, **LATER).boxed()
    dist.Work.unbox(boxed).wait()
    return tensor
