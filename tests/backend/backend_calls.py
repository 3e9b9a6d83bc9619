"""Every call of torch.distributed, on small whole numbers, which no order of adding rounds."""

import functools

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode

Op = dist.ReduceOp
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def whole(*shape, dtype=torch.float32):
    return torch.randint(0, 4, shape).to(dtype)


def several(*shape):
    return [whole(*shape) for _ in range(dist.get_world_size())]


def after(call, result, *arguments, **options):
    call(result, *arguments, **options)
    return result


def neighbours():
    return [(dist.get_rank() + step) % dist.get_world_size() for step in (-1, 1)]


def both_ways(scenario):
    """Runs it with blocking calls, and again with calls that return a Work."""

    def finished(call):
        return lambda *arguments, **options: call(*arguments, **options, async_op=True).wait()

    @functools.wraps(scenario)
    def run():
        return [scenario(lambda call: call), scenario(finished)]

    return run


@both_ways
def use_all_reduce(way):
    arithmetic = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX]
    cases = [
        *((op, dtype) for op in arithmetic for dtype in (*FLOATS, *INTEGERS, torch.bool)),
        *((op, dtype) for op in (Op.BAND, Op.BOR, Op.BXOR) for dtype in INTEGERS),
        (Op.SUM, torch.complex64),
    ]
    return [after(way(dist.all_reduce), whole(5, 3, dtype=dtype), op) for op, dtype in cases]


@both_ways
def use_odd_shapes(way):
    tensors = [whole(), whole(0), whole(300_001), whole(4, 5).T, torch.nn.Parameter(whole(3))]
    return [after(way(dist.all_reduce), tensor).detach() for tensor in tensors]


@both_ways
def use_broadcast(way):
    dtypes = [torch.float32, torch.bool, torch.complex128]
    return [after(way(dist.broadcast), whole(7, dtype=dtype), 1) for dtype in dtypes]


@both_ways
def use_reduce(way):
    result = after(way(dist.reduce), whole(9), 2, Op.MAX)
    return result if dist.get_rank() == 2 else []


@both_ways
def use_all_gather(way):
    size = dist.get_world_size()
    return [
        after(way(dist.all_gather), several(2, 3), whole(2, 3)),
        after(way(dist.all_gather_into_tensor), whole(2 * size, 3), whole(2, 3)),
    ]


@both_ways
def use_reduce_scatter(way):
    rank, size = dist.get_rank(), dist.get_world_size()
    uneven = [whole(other + 1) for other in range(size)]
    return [
        after(way(dist.reduce_scatter), whole(4), several(4)),
        after(way(dist.reduce_scatter), whole(rank + 1), uneven),
        after(way(dist.reduce_scatter_tensor), whole(2, 3), whole(2 * size, 3), Op.MIN),
    ]


@both_ways
def use_gather_and_scatter(way):
    is_root = dist.get_rank() == 1
    gathered = several(5) if is_root else []
    way(dist.gather)(whole(5), gathered or None, 1)
    distinct, repeated = several(5), [whole(5)] * dist.get_world_size()
    return gathered + [
        after(way(dist.scatter), whole(5), sources if is_root else None, 1)
        for sources in (distinct, repeated)
    ]


@both_ways
def use_all_to_all(way):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent = [(rank + 2 * peer) % 3 for peer in range(size)]
    received = [(peer + 2 * rank) % 3 for peer in range(size)]
    call = way(dist.all_to_all_single)
    return [
        after(call, whole(2 * size, 3), whole(2 * size, 3)),
        after(call, whole(sum(received), 2), whole(sum(sent), 2), received, sent),
    ]


def use_coalesced_calls():
    size, results = dist.get_world_size(), [whole(3), whole(2, 2)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in results:
            dist.all_reduce(tensor)
    manager.wait()
    gathered, scattered = [whole(size), whole(2 * size)], [whole(1), whole(2)]
    with dist._coalescing_manager():
        for output in gathered:
            dist.all_gather_into_tensor(output, whole(len(output) // size))
    with dist._coalescing_manager():
        for output in scattered:
            dist.reduce_scatter_tensor(output, whole(len(output) * size))
    lists = [[whole(2), whole(3)] for _ in range(size)]
    dist.all_gather_coalesced(lists, [whole(2), whole(3)])
    summed = dist.all_reduce_coalesced([whole(2), whole(3)], async_op=True).wait()
    return [results, gathered, scattered, lists, summed]


def use_sparse_all_reduce():
    dense = [whole(6, 2), whole(6, 2) * (dist.get_rank() == 1), torch.zeros(6, 2)]
    tensors = [each.to_sparse(1) for each in dense] + [whole(3, 4).to_sparse()]
    return [after(dist.all_reduce, tensor).to_dense() for tensor in tensors]


def use_sends_with_tags():
    """The receives are posted in the other order."""
    before, following = neighbours()
    received = [whole(3), whole(70_000)]
    works = [dist.irecv(received[tag], before, tag=1000 + tag) for tag in (1, 0)]
    works += [dist.isend(whole(len(received[tag])), following, tag=1000 + tag) for tag in (0, 1)]
    dist.barrier()
    for work in works:
        work.wait()
    return received


def use_receives_from_any_source():
    if dist.get_rank() != 0:
        dist.send(whole(4), 0, tag=9)
        return []
    tensors = several(4)[1:]
    return {dist.recv(tensor, tag=9): tensor for tensor in tensors}


def use_batched_sends():
    (before, following), received = neighbours(), whole(5)
    batch = [dist.P2POp(dist.isend, whole(5), following), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received


def use_objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    own = {"rank": rank, "values": whole(rank * 3)}
    everyone = after(dist.all_gather_object, [None] * size, own)
    gathered = [None] * size if rank == 1 else None
    dist.gather_object(own, gathered, 1)
    scattered = after(dist.scatter_object_list, [None], everyone[::-1], 2)
    passed = [own]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(passed, 1 - rank)
    return [
        everyone,
        gathered or [],
        scattered,
        passed,
        after(dist.broadcast_object_list, [own], 1),
    ]


def use_subgroups():
    results = []
    for ranks in ([1, 2], [0, 2], [1]):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            results += [after(dist.all_reduce, whole(3), group=group)]
            results += [after(dist.broadcast, whole(3), ranks[-1], group=group)]
            dist.monitored_barrier(group)
            dist.destroy_process_group(group)
    return results


def use_short_forms():
    group, tensors = dist.group.WORLD, [whole(3) for _ in range(4)]
    gathered = several(3)
    group.allreduce(tensors[0]).wait()
    group.allreduce([tensors[1]]).wait()
    group.allreduce([tensors[2]], Op.MAX).wait()
    group.broadcast(tensors[3], root=1).wait()
    group.allgather(gathered, whole(3)).wait()
    group.barrier().wait()
    return tensors + gathered


def use_futures():
    """The second call starts, and is waited for, inside the first one's callback."""

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    work = dist.all_reduce(whole(3), async_op=True)
    return [work.get_future().then(again).wait(), work.wait(), work.result(), work.is_completed()]


def use_functional_collectives():
    group, size = dist.group.WORLD, dist.get_world_size()
    results = [
        functional.all_reduce(whole(3), "sum", group),
        functional.broadcast(whole(3), 1, group),
        functional.all_gather_tensor(whole(2), 0, group),
        functional.reduce_scatter_tensor(whole(2 * size), "max", 0, group),
        functional.all_to_all_single(whole(size), None, None, group),
        *functional.all_reduce_coalesced([whole(2), whole(3)], "sum", group),
        *functional.all_gather_into_tensor_coalesced([whole(2), whole(3)], group),
    ]
    return [result + 0 for result in results]


def use_a_result_that_has_not_been_waited_for():
    pending = functional.all_reduce(whole(3), "sum", dist.group.WORLD)
    return after(dist.all_gather, several(3), pending)


def use_a_call_that_a_graph_waits_for():
    """A call that the program has waited for itself must leave torch's list of them."""
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(whole(3))
        dist.all_reduce(whole(3), async_op=True).wait()
        tensor = whole(100_000)
        dist.all_reduce(tensor, async_op=True)
        result = torch.ops._c10d_functional.wait_tensor(tensor).clone()
    return [result, torch._C._distributed_c10d._get_work_registry_size()]


def use_fake_tensors():
    with FakeTensorMode():
        return after(dist.all_reduce, torch.ones(dist.get_rank() + 1)).shape


def use_a_mode_that_counts():
    with CommDebugMode() as mode:
        results = [
            after(dist.all_reduce, whole(3), Op.MAX),
            after(dist.broadcast, whole(3), 2),
            after(dist.all_gather_into_tensor, whole(dist.get_world_size()), whole(1)),
        ]
    return [results, mode.get_total_counts()]


def functional_all_gather_with_an_output():
    size, operators = dist.get_world_size(), torch.ops._c10d_functional
    name, out = dist.group.WORLD.group_name, whole(2 * size)
    return operators.wait_tensor(
        operators.all_gather_into_tensor_out(whole(2), size, name, out=out)
    )


def operators_called_directly():
    (before, following), group = neighbours(), dist.group.WORLD.boxed()
    received = [whole(3), whole(3)]
    works = [
        torch.ops.c10d.recv_([received[0]], group, before, 5),
        torch.ops.c10d.recv_any_source_([received[1]], group, 6),
        *(torch.ops.c10d.send([whole(3)], group, following, tag) for tag in (5, 6)),
    ]
    for work in works:
        work.wait()
    return received


# These reach a backend only through torch's own kernels, which can call Python from 2.14.
FROM_TORCH_2_14 = [functional_all_gather_with_an_output, operators_called_directly]
