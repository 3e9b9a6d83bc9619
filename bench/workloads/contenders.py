"""Ways to train over a slow link, each with the settings that the race tries."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bench.workloads.learners import Learner

STOCK = "Stock DDP"


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[..., Iterator[nn.Module]]  # yields the module to train, and then cleans up
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def described_settings(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.settings.items())

    def training(self, learner: Learner) -> contextlib.AbstractContextManager[nn.Module]:
        return contextlib.contextmanager(self.start)(learner, **self.settings)


def _ddp(learner: Learner, state: object = None, hook: Any = None) -> Iterator[nn.Module]:
    ddp = DistributedDataParallel(learner.model)
    if hook is not None:
        ddp.register_comm_hook(state, hook)
    yield ddp


def _fp16(learner: Learner) -> Iterator[nn.Module]:
    return _ddp(learner, None, default_hooks.fp16_compress_hook)


def _power_sgd(learner: Learner, rank: int) -> Iterator[nn.Module]:
    state = powerSGD_hook.PowerSGDState(
        None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
    )
    return _ddp(learner, state, powerSGD_hook.powerSGD_hook)


def _post_local_sgd(learner: Learner, period: int, warmup: int) -> Iterator[nn.Module]:
    """Averages after each `period`-th step, as PostLocalSGDOptimizer would."""
    averager = PeriodicModelAverager(period, warmup_steps=period - 1)
    learner.optimizer.register_step_post_hook(
        lambda optimizer, *_: averager.average_parameters(optimizer.param_groups)
    )
    state = local_sgd.PostLocalSGDState(None, None, warmup, post_local_gradient_allreduce=False)
    return _ddp(learner, state, local_sgd.post_localSGD_hook)


def _diloco(learner: Learner, period: int, rate: float, momentum: float) -> Iterator[nn.Module]:
    """Each rank is one of torchft's replica groups. `rate` and `momentum` are the outer SGD's."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    first, ranks = os.environ["MASTER_ADDR"], dist.get_world_size()
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((first, 1))  # sends nothing
        own = route.getsockname()[0]
    lighthouse = LighthouseServer(f"{own}:0", min_replicas=ranks)  # only rank 0's is used
    port = [lighthouse.address().rpartition(":")[2]]
    dist.broadcast_object_list(port)
    store = dist.TCPStore(own, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=ranks,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=own,
        store_port=store.port,
        lighthouse_addr=f"http://{first}:{port[0]}",
        replica_id=str(dist.get_rank()),
        hostname=own,
        init_sync=False,
    )
    outer = torch.optim.SGD(learner.model.parameters(), rate, momentum, nesterov=True)
    with DiLoCo(manager, [learner.model], learner.optimizer, outer, period, use_bucketization=True):
        yield learner.model
    dist.barrier()
    manager.shutdown()
    lighthouse.shutdown()


def _ours(learner: Learner, **options: Any) -> Iterator[nn.Module]:
    ddp = bucketline.wrap(learner.model, **options)
    yield ddp
    bucketline.state_of(ddp).close()


def contenders() -> list[Contender]:
    """DiLoCo is among them after `pip install torchft opentelemetry-sdk==1.39.0`."""
    found = [
        Contender(STOCK, _ddp),
        Contender("DDP's fp16 hook", _fp16),
        *(Contender("DDP's PowerSGD hook", _power_sgd, {"rank": rank}) for rank in (2, 4, 8)),
        *(
            Contender("Post-local SGD", _post_local_sgd, {"period": period, "warmup": warmup})
            for period, warmup in [(10, 0), (25, 0), (50, 0), (100, 0), (25, 10)]
        ),
    ]
    if importlib.util.find_spec("torchft"):
        outer = [(25, 0.7, 0.9), *((period, 1, 0.5) for period in (10, 25, 50, 100))]
        found += [
            Contender("DiLoCo", _diloco, {"period": period, "rate": rate, "momentum": momentum})
            for period, rate, momentum in outer
        ]
    return [
        *found,
        Contender("Ours, int4", _ours, {"compression": "int4"}),
        Contender("Ours, int4 and staleness", _ours, {"compression": "int4", "staleness": 1}),
    ]
