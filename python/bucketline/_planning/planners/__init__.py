"""Makes the plan of a given name."""

from collections.abc import Sequence

from bucketline._options import COMPRESSIONS, MAX_LANES, check_choice, check_integer
from bucketline._planning.model.costs import Costs, halving_algorithms
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.workload import Workload
from bucketline._planning.planners import rules
from bucketline._planning.planners.auto import auto
from bucketline._planning.planners.deferral import with_deferral
from bucketline._planning.planners.problem import Problem

PLAN_NAMES = ("auto", "wfbp", "single", "mg-wfbp", "asc-wfbp")
STOCK_DDP = "ddp"
# `direct` takes a socket and slots for every peer, on each lane. Larger jobs have to ask for it.
MOST_RANKS_FOR_DIRECT = 32


def make_plan(
    workload: Workload,
    network: Network,
    name: str = "auto",
    *,
    lanes: int = 1,
    algorithms: Sequence[str] | None = None,
    compression: str | None = None,
    staleness: int = 0,
    overlap_forward: bool = False,
    splits_groups: bool = True,
) -> Plan:
    """The plan `name`, one of PLAN_NAMES or STOCK_DDP. The same arguments give the same plan.

    It uses at most `lanes` lanes. Each group gets the fastest of `algorithms`, by default of all
    that have a curve; compression leaves no choice.

    With `overlap_forward`, all-gathers are deferred where that gains. Only `auto` chooses other
    groups for it. Without `splits_groups`, a group is gathered all early or all late.
    """
    check_choice("plan", name, (*PLAN_NAMES, STOCK_DDP))
    check_choice("compression", compression, COMPRESSIONS)
    check_integer("lanes", lanes, 1, MAX_LANES)
    if overlap_forward and staleness:
        raise ValueError(
            "overlap_forward does not go with staleness=1, which already hides as much"
        )
    if network.ranks > MOST_RANKS_FOR_DIRECT and not (algorithms or compression):
        algorithms = [each for each in network.curves if each != "direct"] or None
    costs = Costs(network, algorithms, compression, workload.buckets)
    problem = Problem(workload, costs, lanes, staleness)
    groups = auto(problem) if name == "auto" else rules.BY_NAME[name](problem)
    if overlap_forward and network.spare_core and halving_algorithms(network, algorithms):
        groups = with_deferral(problem, groups, regroups=name == "auto", splits=splits_groups)
    return problem.plan(groups, name)
