#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "host/tuning.h"
#include "schedule/checker.h"
#include "schedule/model.h"
#include "schedule/ordering.h"
#include "seeded.h"

namespace bucketline::testing {
namespace {

using enum Collective;

constexpr std::array kScheduled = {kAllReduce, kBroadcast, kReduce, kReduceScatter, kAllGather};

// Hosts with so many ranks, which are shuffled.
Topology cluster(const std::vector<int>& ranks_by_host) {
  std::vector<int> labels;
  for (size_t host = 0; host < ranks_by_host.size(); ++host) {
    labels.insert(labels.end(), ranks_by_host[host], static_cast<int>(host));
  }
  auto random = seeded(labels.size());
  std::ranges::shuffle(labels, random);
  Topology topology{.hosts = {}, .over_tcp = ranks_by_host.size() > 1};
  for (const int label : labels) {
    topology.hosts.push_back(static_cast<int>(std::ranges::find(labels, label) - labels.begin()));
  }
  return topology;
}

// Every way to put 1 to 4 ranks on each of up to 4 hosts, and some larger clusters.
std::vector<Topology> clusters() {
  std::vector<std::vector<int>> shapes{{}};
  for (size_t next = 0; shapes[next].size() < 4; ++next) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      shapes.push_back(shapes[next]);
      shapes.back().push_back(ranks);
    }
  }
  shapes.erase(shapes.begin());
  shapes.insert(shapes.end(), {{8, 8, 8, 8}, {8, 1, 1}, {8, 2, 2, 7}, {6, 3, 2, 5, 1}, {16, 15}});
  shapes.emplace_back(12, 3);
  std::vector<Topology> all(shapes.size());
  std::ranges::transform(shapes, all.begin(), cluster);
  return all;
}

std::vector<const Form*> hierarchical_forms() {
  std::vector<const Form*> found;
  for (const Form& form : forms()) {
    if (form.algorithm == Algorithm::kHierarchical) found.push_back(&form);
  }
  return found;
}

// What the busiest host's link carries one way, in whole vectors.
double busiest_link(const Form& form, Collective collective, int root, const Topology& topology) {
  const auto schedules = make_schedules(form, collective, root, topology);
  std::map<std::pair<int, bool>, int> chunks;
  int most = 0;
  for (int rank = 0; rank < topology.size(); ++rank) {
    for (const Step& step : schedules[rank].steps) {
      for (const int peer : step.destinations) {
        if (topology.hosts[peer] == topology.hosts[rank]) continue;
        most = std::max({most, ++chunks[{topology.hosts[rank], false}],
                         ++chunks[{topology.hosts[peer], true}]});
      }
    }
  }
  return static_cast<double>(most) / schedules.front().chunks;
}

TEST_CASE("the hierarchy is right on hosts of any sizes, in any order") {
  for (const Topology& topology : clusters()) {
    const int size = topology.size();
    for (const Form* form : hierarchical_forms()) {
      for (const Collective collective : kScheduled) {
        for (const int root : is_rooted(collective) ? std::set{0, size - 1} : std::set{0}) {
          const auto fault =
              find_fault(collective, root, make_schedules(*form, collective, root, topology));
          REQUIRE_MESSAGE(!fault, text(name(collective), " on ", size, ": ", fault.value_or("")));
        }
      }
    }
    REQUIRE(adds_in_one_order(Algorithm::kHierarchical, topology));
  }
}

TEST_CASE("two halves make the all-reduce, on hosts of any sizes") {
  for (const Topology& topology : clusters()) {
    for (const Form& form : forms()) {
      if (!form.has_halves) continue;
      const auto fault = find_fault_in_halves(make_schedules(form, kAllReduce, 0, topology));
      REQUIRE_MESSAGE(!fault, name(form.algorithm), ": ", fault.value_or(""));
    }
  }
}

TEST_CASE("a link carries what the hierarchy states, and no more than it must") {
  for (const Topology& topology : clusters()) {
    const Shape shape = Shape::of(topology);
    if (!shape.has_levels()) continue;
    const int root = topology.size() - 1;
    for (const Form* form : hierarchical_forms()) {
      for (const Collective collective : kScheduled) {
        const double carried = busiest_link(*form, collective, root, topology);
        REQUIRE(carried == doctest::Approx(form->levels(collective, shape).between.volume));
        if (is_rooted(collective)) REQUIRE(carried == 1);
      }
    }
    REQUIRE(busiest_link(compressing_form(Algorithm::kAuto, shape), kAllReduce, 0, topology) ==
            doctest::Approx(2 * (shape.hosts - 1.0) / shape.hosts));
  }
}

TEST_CASE("only messages between hosts are encoded, in two hops") {
  for (const Topology& topology : clusters()) {
    const Shape shape = Shape::of(topology);
    const Form& form = compressing_form(Algorithm::kAuto, shape);
    REQUIRE((form.algorithm == Algorithm::kHierarchical) == shape.has_levels());
    REQUIRE(compressing_form(Algorithm::kDirect, shape).algorithm == Algorithm::kDirect);
    if (!shape.has_levels()) continue;
    const auto schedules = make_schedules(form, kAllReduce, 0, topology);
    std::map<int, std::set<int>> encoding_rounds;
    for (int rank = 0; rank < topology.size(); ++rank) {
      for (const Step& step : schedules[rank].steps) {
        for (const int peer : step.destinations) {
          const bool leaves = topology.hosts[peer] != topology.hosts[rank];
          REQUIRE(leaves == (step.stage == Stage::kBetweenHosts));
          if (leaves) encoding_rounds[step.chunk].insert(step.round);
        }
      }
    }
    for (const auto& [chunk, rounds] : encoding_rounds) REQUIRE(rounds.size() == 2);
  }
}

TEST_CASE("a host sums later tiles while the first is still away") {
  const Topology topology = cluster({2, 2});
  const Form& form = compressing_form(Algorithm::kAuto, Shape::of(topology));
  for (const auto& [collective, tiles] : {std::pair(kAllReduce, 3U), {kReduceScatter, 2U}}) {
    const Schedule schedule = make_schedule(form, collective, 0, topology);
    const Ordering ordering(schedule);
    std::vector<size_t> done(schedule.steps.size());
    for (int pass = 0; pass < 9; ++pass) {
      for (size_t i = 0; i < done.size(); ++i) {
        if (schedule.steps[i].stage == Stage::kFirst) done[i] = ordering.limit(i, done, 9, 1);
      }
    }
    for (size_t i = 0; i < done.size(); ++i) {
      if (schedule.steps[i].stage == Stage::kFirst) REQUIRE(done[i] >= tiles);
    }
  }
}

TEST_CASE("auto takes the hierarchy where it spares the link") {
  const auto takes_it = [](const std::vector<int>& hosts, Collective collective, size_t bytes) {
    const Topology topology = cluster(hosts);
    const Link link = host_link(topology, 1);
    return choose({.collective = collective}, bytes, Shape::of(topology), link).form->algorithm ==
           Algorithm::kHierarchical;
  };
  constexpr size_t kLarge = 16U << 20U;
  for (const std::vector<int>& hosts : {std::vector{2, 2}, {4, 4}, {2, 2, 2}, {8, 8, 8, 8}}) {
    for (const Collective collective : {kAllReduce, kReduceScatter, kAllGather}) {
      CHECK_MESSAGE(takes_it(hosts, collective, kLarge), text(name(collective), hosts.size()));
    }
  }
  CHECK(takes_it({3, 1}, kAllReduce, kLarge));
  // A ring hardly sends more here, and needs no further stages.
  CHECK(!takes_it(std::vector(32, 2), kAllReduce, 1U << 30U));
  for (const size_t bytes : {size_t{8}, kLarge}) {
    CHECK(!takes_it({4}, kAllReduce, bytes));
    CHECK(!takes_it({1, 1, 1, 1}, kAllReduce, bytes));
  }
}

}  // namespace
}  // namespace bucketline::testing
