"""Costs and plans where hosts have several ranks."""

import dataclasses

import pytest

from bucketline._planning import Network, Profile, format_profile, make_plan, parse_profile
from bucketline._planning.model.links import LINKS, Link, link_behind, link_network
from bucketline._planning.planners.comparison import Comparison
from planning.cases import MIB, cost_of, random_case

approx = pytest.approx
SLOW, FAST = Link(1e8, 0), Link(1e13, 0)


@pytest.mark.parametrize(("ranks", "hosts"), [(8, 2), (32, 4), (9, 3)])
def test_a_link_carries_the_vector_as_if_its_host_were_one_rank(ranks, hosts):
    network, size = link_network(ranks, SLOW, ranks // hosts, FAST), 64 * MIB
    floor = 2 * (hosts - 1) / hosts * size / SLOW.rate
    exact, int8 = (cost_of(size, network, codec) for codec in (None, "int8"))
    assert (exact.algorithm, exact.total) == ("hierarchical", approx(floor, rel=1e-3))
    assert (int8.algorithm, int8.total) == ("hierarchical", approx(floor * 65 / 256, rel=1e-3))
    assert link_behind(network).rate == approx(SLOW.rate, rel=1e-3)


def test_compression_does_not_relieve_the_link_within_a_host():
    network, size = link_network(8, FAST, 4, SLOW), 64 * MIB
    for codec in (None, "fp16", "int8"):
        total = cost_of(size, network, codec, ["hierarchical"]).total
        assert total == approx(1.5 * size / SLOW.rate, rel=0.01)


@pytest.mark.parametrize("ranks_per_host", [1, 8])
def test_there_is_no_hierarchy_without_levels(ranks_per_host):
    network = link_network(8, SLOW, ranks_per_host)
    assert network.hosts is None and "hierarchical" not in network.curves
    assert cost_of(MIB, network, "int8").algorithm == "direct"


def test_plans_take_the_hierarchy_but_stock_ddp_cannot():
    workload, network = random_case(0, 5)[0], link_network(8, LINKS["1GbE"], 4)
    auto, stock = map(Comparison(workload, network).plans.get, ("auto", "ddp"))
    assert {group.algorithm for group in auto.groups} == {"hierarchical"}
    assert "hierarchical" not in {group.algorithm for group in stock.groups}


def test_a_profile_keeps_the_hosts_only_where_they_matter():
    workload, network = random_case(0, 5)[0], link_network(8, LINKS["1GbE"], 4)
    profile = Profile(workload, network, make_plan(workload, network), "cpu")
    assert parse_profile(format_profile(profile), "text").network == network
    flat = dataclasses.replace(profile, network=link_network(8, LINKS["1GbE"]))
    assert '"hosts"' not in format_profile(flat)
    with pytest.raises(ValueError, match="fewer than the 4 ranks; got 4"):
        Network(4, hosts=4)
