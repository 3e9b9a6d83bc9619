"""Makes the plan of a given name."""

import dataclasses
from collections.abc import Callable, Sequence

from bucketline._options import COMPRESSIONS, HIERARCHICAL, MAX_LANES, check_choice, check_integer
from bucketline._planning.model.costs import CostedGroup, Costs
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Group, Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.planners import rules
from bucketline._planning.planners.auto import auto
from bucketline._planning.planners.overlap import with_overlap
from bucketline._planning.planners.problem import Problem
from bucketline._planning.planners.slack import with_slack

PLAN_NAMES = ("auto", "wfbp", "single", "mg-wfbp", "asc-wfbp")
STOCK_DDP = "ddp"

_PLANNERS: dict[str, Callable[[Problem], list[CostedGroup]]] = {
    "auto": auto,
    "wfbp": rules.wfbp,
    "single": rules.single,
    "mg-wfbp": rules.mg_wfbp,
    "asc-wfbp": rules.asc_wfbp,
    STOCK_DDP: rules.stock_ddp,
}


def make_plan(
    workload: Workload,
    network: Network,
    name: str = "auto",
    *,
    lanes: int = 1,
    algorithms: Sequence[str] | None = None,
    compression: str | None = None,
    staleness: int = 0,
    slack: bool = False,
    overlap_forward: bool = False,
    splits_groups: bool = True,
) -> Plan:
    """The plan `name`, one of PLAN_NAMES or STOCK_DDP. The same arguments give the same plan.

    It uses at most `lanes` lanes. Each group gets the fastest of `algorithms`, by default of all
    that have a curve; compression leaves no choice. With `slack`, `auto` gives up at most
    0.1% of the predicted step to lose less on a link that turns out slower.

    With `overlap_forward`, all-gathers are deferred where that gains. Only `auto` chooses other
    groups for it. Without `splits_groups`, a group is gathered all early or all late.
    """
    planner = _PLANNERS[check_choice("plan", name, tuple(_PLANNERS))]
    codec = check_choice("compression", compression, COMPRESSIONS)
    if overlap_forward and staleness:
        raise ValueError(
            "overlap_forward does not go with staleness=1, which already hides as much"
        )
    if name == STOCK_DDP and algorithms is None:
        algorithms = stock_algorithms(network)
    costs = Costs(network, algorithms, codec, workload.buckets)
    problem = Problem(
        workload,
        costs,
        check_integer("lanes", lanes, 1, MAX_LANES),
        check_integer("staleness", staleness, 0, 1),
    )
    chosen = planner(problem)
    if overlap_forward:
        regroups = planner is auto
        chosen = with_overlap(problem, chosen, algorithms, regroups=regroups, splits=splits_groups)
    if slack and planner is auto and not any(each.halves for each in chosen):
        chosen = with_slack(problem, chosen)
    return plan_of(name, chosen, compression, staleness)


def stock_network(network: Network) -> Network:
    """Stock DDP sends every byte."""
    return dataclasses.replace(network, packs=False)


def stock_algorithms(network: Network) -> list[str] | None:
    """Stock DDP has its backend's algorithms, for which the flat ones stand."""
    return [each for each in network.curves if each != HIERARCHICAL] or None


def plan_of(
    name: str, groups: Sequence[CostedGroup], compression: str | None = None, staleness: int = 0
) -> Plan:
    return Plan(name, tuple(map(_group, groups)), compression, staleness)


def _group(costed: CostedGroup) -> Group:
    share, turn = (costed.halves.share, costed.halves.turn) if costed.halves else (0.0, 0)
    return Group(costed.buckets, costed.lane, costed.cost.algorithm, share, turn)
