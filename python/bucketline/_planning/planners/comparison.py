"""Every plan, other options and stock DDP, simulated for one workload on one network."""

from dataclasses import dataclass
from functools import cached_property

from bucketline._planning.model.hosts import Hosts
from bucketline._planning.model.network import Network
from bucketline._planning.model.plan import Plan
from bucketline._planning.model.timeline import Event
from bucketline._planning.model.workload import Workload
from bucketline._planning.planners import PLAN_NAMES, STOCK_DDP, make_plan, stock_network
from bucketline._planning.planners.advice import DEFAULTS, Advisor, Options, Removal
from bucketline._planning.planners.rivals import Rivals, rivals
from bucketline._planning.simulator.prediction import Prediction, predict
from bucketline._planning.simulator.simulation import Simulation


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    network: Network
    hosts: Hosts
    plans: dict[str, Plan]
    predictions: dict[str, Prediction]

    @property
    def auto(self) -> Prediction:
        return self.predictions["auto"]

    @property
    def options(self) -> Options:
        """Those that `auto` uses."""
        return Options.of(self.plans["auto"])

    @cached_property
    def rivals(self) -> Rivals:
        return rivals(self.workload, self.network, self.hosts)

    @cached_property
    def additions(self) -> dict[Options, float]:
        return self._advisor.additions()

    @cached_property
    def removal(self) -> Removal | None:
        return self._advisor.removal()

    @property
    def alternatives(self) -> dict[Options, float]:
        """The step of `auto` with fewer options, and with more."""
        return dict([self.removal] if self.removal else []) | self.additions

    @property
    def what_ifs(self) -> dict[str, float]:
        """The same, by the arguments to change."""
        steps = self.alternatives
        return {options.written_after(self.options): step for options, step in steps.items()}

    def events(self, plan_name: str) -> list[Event]:
        plan = self.plans[plan_name]
        network = stock_network(self.network) if plan_name == STOCK_DDP else self.network
        return list(Simulation(self.workload, network, plan, self.hosts, by_layer=True).events())

    @property
    def _advisor(self) -> Advisor:
        return Advisor(self.workload, self.network, self.plans["auto"], self.hosts)


def compare(
    workload: Workload,
    network: Network,
    hosts: Hosts,
    *,
    lanes: int,
    options: Options = DEFAULTS,
) -> Comparison:
    """Stock DDP stays exact and synchronous, whatever the other plans are given."""
    # A group leaves when the slowest rank has it, so that is the rank to plan for.
    slowest = workload.slowed(hosts.slowest(network.ranks))
    plans = {
        name: make_plan(slowest, network, name, lanes=lanes, **options._asdict())
        for name in PLAN_NAMES
    }
    predictions = {name: predict(workload, network, plan, hosts) for name, plan in plans.items()}
    stock = stock_network(network)
    plans[STOCK_DDP] = make_plan(slowest, stock, STOCK_DDP)
    predictions[STOCK_DDP] = predict(workload, stock, plans[STOCK_DDP], hosts)
    return Comparison(workload, network, hosts, plans, predictions)
