"""What a plan will do: its step time, and what holds it back."""

import itertools
from dataclasses import dataclass

from bucketline._planning.model.hosts import EQUAL_HOSTS, Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.simulator.bounds import bounds
from bucketline._planning.simulator.simulation import NEGLIGIBLE, Simulation
from bucketline._planning.simulator.tasks import COMPUTE, STARTUP, TRANSFER, Task

# A loss below this share of the step is not worth the name of bottleneck.
_NOTABLE = 0.05

_Path = list[tuple[Task, float]]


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
    critical_path: tuple[tuple[str, float], ...]  # the kinds of event, with their seconds


def predict(
    workload: Workload, network: Network, plan: Plan, hosts: Hosts = EQUAL_HOSTS
) -> Prediction:
    simulation = Simulation(workload, network, plan, hosts)
    step, path = simulation.step, _critical_path(simulation)
    slowdown = hosts.slowest(network.ranks)
    slowest = workload.slowed(slowdown)
    compute = max(slowest.compute, hosts.reading(network.ranks) + hosts.copy)
    exposed = max(0.0, step - compute)
    least = bounds(slowest, network, plan.compression)

    losses = {
        "straggler": slowest.compute - workload.compute,
        "data": compute - slowest.compute,
        _cause_of_exposure(path, network): exposed,
    }
    cause = max(losses, key=losses.__getitem__)
    if step - workload.compute <= _NOTABLE * step:
        cause = "compute"
    share = f"{exposed / step if step else 0:.1%}"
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
    computing = [task for task in simulation.tasks if task.load == COMPUTE]
    stretches = itertools.groupby(path, key=lambda each: each[0].kind)
    return Prediction(
        step=step,
        compute=compute,
        exposed=exposed,
        busy=sum(task.end - task.start for task in computing if task.step == simulation.last.step),
        hidden=_hidden(simulation, computing) if plan.defers else 0.0,
        efficiency=min(1.0, max(workload.compute, hosts.read + hosts.copy) / step) if step else 1.0,
        hook_bound=max(least.hook, compute),
        forward_bound=max(least.forward, compute),
        limit=max(least.limit, compute),
        collectives=len(plan.groups),
        bottleneck=sentences[cause],
        cause=cause,
        critical_path=tuple((kind, sum(part for _, part in parts)) for kind, parts in stretches),
    )


def _critical_path(simulation: Simulation) -> _Path:
    """The chain of tasks that sets the length of one step, each with its part of the step."""
    path, task = [], simulation.last
    begin = task.end - simulation.step
    while task.cause is not None and task.end > begin + NEGLIGIBLE:
        path.append((task, task.end - max(task.start, begin)))
        task = task.cause
    return [each for each in reversed(path) if each[1] > NEGLIGIBLE]


def _cause_of_exposure(path: _Path, network: Network) -> str:
    """The largest part of what sending adds to the critical path."""
    seconds = dict.fromkeys(("transfer", "start-up", "processor"), 0.0)
    for task, part in path:
        if task.load == COMPUTE:
            submitting = network.submit if task.kind == "backward" else 0.0
            seconds["processor"] += max(0.0, part - task.work) + submitting
        elif task.load == STARTUP:
            seconds["start-up"] += part
        elif task.load == TRANSFER:
            seconds["transfer" if network.spare_core else "processor"] += part
    return max(seconds, key=seconds.__getitem__)


def _hidden(simulation: Simulation, computing: list[Task]) -> float:
    """How long one step's late all-gathers run beside compute."""
    first, *_ = gathers = list(simulation.late_gathers[-2].values())
    assert first.cause is not None  # its start-up
    start, end = first.cause.start, gathers[-1].end
    return sum(max(0.0, min(task.end, end) - max(task.start, start)) for task in computing)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
