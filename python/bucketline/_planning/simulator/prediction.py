"""What a plan will do: its step time, and what holds it back."""

import dataclasses
from dataclasses import dataclass

from bucketline._planning.model.hosts import EQUAL_HOSTS, Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Group, Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.bounds import bounds
from bucketline._planning.simulator.simulation import Simulation, Stretch
from bucketline._planning.simulator.tasks import COMPUTE, STARTUP, TRANSFER

# A loss below this share of the step is not worth the name of bottleneck.
_NOTABLE = 0.05


@dataclass(frozen=True)
class Prediction:
    step: float
    compute: float  # the step if sending cost nothing
    exposed: float  # what sending adds to that
    busy: float  # the step less its waits
    hidden: float  # the all-gathers' time beside the rest of the step and the next forward pass
    efficiency: float  # the step of one rank on its own, over `step`
    hook_bound: float
    forward_bound: float
    limit: float
    collectives: int
    bottleneck: str
    cause: str  # in a word: compute, straggler, data, processor, start-up or transfer
    critical_path: tuple[Stretch, ...]


def predict(
    workload: Workload, network: Network, plan: Plan, hosts: Hosts = EQUAL_HOSTS
) -> Prediction:
    simulation = Simulation(workload, network, plan, hosts)
    step = simulation.step
    compute = _step_without_sending(workload, network.ranks, hosts)
    alone = _step_without_sending(workload, 1, dataclasses.replace(hosts, stragglers=()))
    slowdown = hosts.slowest(network.ranks)
    slowest = workload.slowed(slowdown)
    least = bounds(slowest, network, plan.compression)

    losses = {
        "straggler": slowest.compute - workload.compute,
        "data": compute - slowest.compute,
        **_causes_of_exposure(simulation, step - compute, network.submit),
    }
    cause = max(losses, key=losses.__getitem__)
    if step - workload.compute <= _NOTABLE * step or not losses[cause]:
        cause = "compute"
    elif cause == "transfer" and not network.spare_core:
        cause = "processor"
    share = f"{(step - compute) / step if step > compute else 0:.1%}"
    crosses_steps = plan.staleness or plan.defers
    hidden_by = ("compute", slowest.compute) if crosses_steps else ("backward", slowest.backward)
    sentences = {
        "compute": f"compute: communication takes only {share} of the step",
        "straggler": f"a straggler: every rank waits for one that takes {slowdown:g} times as long",
        "data": f"data loading: ranks wait {_ms(losses['data'])} a step for their batches",
        "processor": f"the processor: sending takes it from compute, and costs {share} of the step",
        "start-up": f"latency: starting all-reduces, above all, costs {share} of the step",
        "transfer": (
            f"the link's bandwidth: the gradients need {_ms(least.wire)} on the wire, "
            f"and {hidden_by[0]} hides at most {_ms(hidden_by[1])}"
            if least.wire > hidden_by[1]
            else f"late gradients: what leaves near the end of backward costs {share} of the step"
        ),
    }
    return Prediction(
        step=step,
        compute=compute,
        exposed=max(0.0, step - compute),
        busy=simulation.busy(),
        hidden=simulation.hidden(),
        efficiency=min(1.0, alone / step) if step else 1.0,
        hook_bound=max(least.hook, compute),
        forward_bound=max(least.forward, compute),
        limit=max(least.limit, compute),
        collectives=len(plan.groups),
        bottleneck=sentences[cause],
        cause=cause,
        critical_path=simulation.critical_path(),
    )


def _step_without_sending(workload: Workload, ranks: int, hosts: Hosts) -> float:
    if not (hosts.read or hosts.copy):
        return workload.compute * hosts.slowest(ranks)
    one_bucket = dataclasses.replace(workload, buckets=workload.buckets[-1:])
    return Simulation(one_bucket, Network(ranks), Plan("single", (Group((0,)),)), hosts).step


def _causes_of_exposure(simulation: Simulation, exposed: float, submit: float) -> dict[str, float]:
    """Divides the exposed time among its causes, as they share the critical path."""
    seconds = dict.fromkeys(("transfer", "start-up", "processor"), 0.0)
    for task, part in simulation.critical_tasks():
        if task.load in (STARTUP, TRANSFER):
            seconds[task.kind] += part
        elif task.load == COMPUTE:
            seconds["processor"] += max(0.0, part - task.work) + submit * (task.kind == "backward")
    total = sum(seconds.values())
    if not total:
        return seconds
    # The cause with the largest part answers for all, or three small causes would hide a large sum.
    main = max(seconds, key=seconds.__getitem__)
    return {cause: exposed * (cause == main) for cause in seconds}


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
