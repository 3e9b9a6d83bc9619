"""The ways to train in parallel that torch ships. Each returns the parameters that it ends with."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import bucketline

WIDTH = 12
STEPS = 4


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def gathered(model):
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for each in model.parameters()
    ]


def train(model, optimizer=None, steps=STEPS, batch=lambda: torch.randn(6, WIDTH)):
    optimizer = optimizer or sgd(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
    return gathered(model)


def line_of_ranks():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(mesh):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel():
    torch.manual_seed(0)  # its ranks work on one batch
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network(), line_of_ranks(), plan)


def pipeline():
    """Returns this rank's stage, and a function that runs one batch through all stages."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = network()
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    inputs = [torch.randn(8, WIDTH)] if rank == 0 else []
    target = torch.randn(8, WIDTH) if rank == size - 1 else None
    return model, functools.partial(schedule.step, *inputs, target=target)


def use_ddp(folder):
    model = nn.Sequential(network(), nn.BatchNorm1d(WIDTH))
    return [train(DistributedDataParallel(model, bucket_cap_mb=1e-4)), list(model.buffers())]


def use_ddp_with_unused_parameters(folder):
    results = []
    for option in ("find_unused_parameters", "static_graph"):
        model = network()
        model.unused = nn.Parameter(torch.ones(3))
        results.append(train(DistributedDataParallel(model, **{option: True})))
    return results


def use_ddp_with_join(folder):
    model = DistributedDataParallel(network())
    with model.join():
        train(model, steps=2 + dist.get_rank())
    return gathered(model)


def use_ddp_with_sparse_gradients(folder):
    model = DistributedDataParallel(nn.Embedding(20, 3, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return train(model, optimizer, batch=lambda: torch.randint(20, (5,)))


def use_ddps_python_hooks(folder):
    low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    results = []
    for state, hook in (
        (None, default_hooks.allreduce_hook),
        (None, default_hooks.fp16_compress_hook),
        (low_rank, powerSGD_hook.powerSGD_hook),
    ):
        model = DistributedDataParallel(network())
        model.register_comm_hook(state, hook)
        results.append(train(model))
    return results


def use_wrap(folder):
    model = bucketline.wrap(network())
    result = train(model, steps=14)
    assert bucketline.state_of(model).report().steps == 14
    bucketline.state_of(model).close()
    return result


def use_zero(folder):
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    result = train(model, optimizer)
    optimizer.consolidate_state_dict()
    return [result, optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}]


def use_fsdp2(folder):
    return train(sharded(line_of_ranks()))


def use_fsdp2_on_two_dimensions(folder):
    shape = (2, dist.get_world_size() // 2)
    return train(sharded(init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard"))))


def use_dtensor(folder):
    mesh = line_of_ranks()
    rows = distribute_tensor(torch.randn(7, 9), mesh, [Shard(0)])
    summands = DTensor.from_local(torch.randn(5, 6), mesh, [Partial()])
    return [
        tensor.redistribute(mesh, [placement]).to_local() + 0
        for tensor in (rows, summands)
        for placement in (Shard(1), Replicate())
    ]


def use_tensor_parallelism(folder):
    return train(tensor_parallel())


def use_a_pipeline(folder):
    model, run_batch = pipeline()
    optimizer = sgd(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        run_batch()
        optimizer.step()
    return gathered(model)


def use_checkpoints(folder):
    saved, results = sharded(line_of_ranks()), []
    train(saved)
    for save in (dcp.save, lambda *state, **place: dcp.async_save(*state, **place).result()):
        place = folder / f"{dist.get_backend()}-{len(results)}"
        save(saved.state_dict(), checkpoint_id=place)
        loaded = network()
        dcp.load(loaded.state_dict(), checkpoint_id=place)
        results.append(gathered(loaded))
        torch.testing.assert_close(results[-1], gathered(saved), rtol=0, atol=0)
    return results


def use_a_compiled_ddp(folder):
    return train(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def compiled_collectives(compiler):
    group = dist.group.WORLD
    # In 2.11, dynamo can ask only a group of torch's exact class for its size.
    size = group.size() if torch.__version__ < "2.12" else None

    def step(values):
        values = values * 2
        dist.all_reduce(values, group=group)
        everyones = values.new_empty((size or dist.get_world_size(group)) * len(values))
        dist.all_gather_into_tensor(everyones, values + 1, group=group)
        dist.reduce_scatter_tensor(values, everyones * 3, group=group)
        return values, everyones

    return torch.compile(step, backend=compiler, fullgraph=True)(torch.randn(5))


def compiled_tensor_parallelism(compiler):
    model = tensor_parallel()
    return train(torch.compile(model, backend=compiler), sgd(model.parameters()))
