// Sum within each host, exchange between the hosts, hand out within each host. A crew has one rank
// of every host, and takes some of the chunks across. A small host's ranks serve in several crews.
#include "schedule/algorithms/algorithms.h"

#include <algorithm>
#include <numeric>

#include "schedule/composition.h"

namespace bucketline::algorithms {
namespace {

using enum Collective;
using Steps = Schedule (*)(const Role&);

struct Levels {
  Steps within;
  Steps between;
  int rounds_within;
  int rounds_between;
};

// The root stands for its host.
Team crew_of(const Role& role, int number) {
  Team crew{.members = {}, .terms = {role.hosts.begin(), role.hosts.end()}};
  int first = 0;
  for (const int ranks : role.hosts) {
    const bool has_root = is_rooted(role.collective) && Host{first, ranks}.has(role.root);
    crew.members.push_back(has_root ? role.root : first + number % ranks);
    first += ranks;
  }
  return crew;
}

// `turn` is the round in which the crew begins its crossing, counted from the earliest.
void add_crew(Schedule& whole, const Role& role, const Levels& levels, const Team& crew,
              const std::vector<int>& chunks, int turn) {
  const Host host = role.host();
  Team neighbours{std::vector<int>(host.ranks)};
  std::iota(neighbours.members.begin(), neighbours.members.end(), host.first);
  const int envoy = *std::ranges::find_if(crew.members, [&](int rank) { return host.has(rank); });
  const auto within = [&](Collective collective, Placement placement) {
    for (const int chunk : chunks) {
      placement.chunks = {chunk};
      const Role towards_envoy{.collective = collective, .rank = role.rank, .root = envoy};
      compose(whole, levels.within, towards_envoy, neighbours, placement);
    }
  };

  // Only an all-reduce may overwrite its input with the host's sum.
  Buffer sum = role.collective == kAllReduce ? Buffer::kOutput : Buffer::kInput;
  if (sum == Buffer::kInput && reduces(role.collective) && host.ranks > 1) sum = Buffer::kPartial;
  if (sum != Buffer::kInput) within(kReduce, {Stage::kFirst, turn, {}, Buffer::kInput, sum});
  int round = turn + (reduces(role.collective) ? levels.rounds_within : 0);
  compose(whole, levels.between, role, crew, {Stage::kBetweenHosts, round, chunks, sum});
  round += levels.rounds_between;
  if (role.collective != kReduce && role.collective != kReduceScatter) {
    within(kBroadcast, {Stage::kLast, round, {}, Buffer::kOutput});
  }
}

Schedule in_order(Schedule schedule) {
  std::ranges::stable_sort(schedule.steps, {}, &Step::round);
  return schedule;
}

Schedule in_shares(const Role& role);

Schedule whole(const Role& role) {
  if (is_sharded(role.collective)) return in_shares(role);
  const Shape shape = Shape::of(role.hosts);
  const Levels levels = is_rooted(role.collective)
                            ? Levels{chain, chain, shape.most - 1, shape.hosts - 1}
                            : Levels{direct_whole, direct_whole, 1, 1};
  if (!shape.has_levels()) return levels.between(role);
  Schedule schedule;
  add_crew(schedule, role, levels, crew_of(role, 0), {0}, 0);
  return in_order(schedule);
}

Schedule in_shares(const Role& role) {
  if (is_rooted(role.collective)) return whole(role);
  const Shape shape = Shape::of(role.hosts);
  if (!shape.has_levels()) return direct_shares(role);
  // An all-reduce gives all hosts equal parts, however many ranks they have, to load links alike.
  const bool sharded = is_sharded(role.collective);
  Schedule schedule{.chunks = sharded ? role.size : shape.hosts * shape.most};
  for (int number = 0; number < shape.most; ++number) {
    const Team crew = crew_of(role, number);
    std::vector<int> chunks;
    for (int host = 0; host < shape.hosts; ++host) {
      const int own_share = number < role.hosts[host] ? crew.members[host] : Placement::kLeftOut;
      chunks.push_back(sharded ? own_share : host * shape.most + number);
    }
    // Crews that may share a pair of ranks take turns, or they would fill its channel.
    const int turn = 2 * (number / shape.fewest);
    add_crew(schedule, role, {direct_whole, direct_shares, 1, 2}, crew, chunks, turn);
  }
  return in_order(schedule);
}

Traffic whole_traffic(Collective collective, int size) {
  return (is_rooted(collective) ? chain_traffic : direct_whole_traffic)(collective, size);
}

Traffic shares_traffic(Collective collective, int size) {
  return (is_rooted(collective) ? chain_traffic : direct_shares_traffic)(collective, size);
}

LevelTraffic shares_levels(Collective collective, const Shape& shape) {
  LevelTraffic traffic{shares_traffic(collective, shape.most),
                       shares_traffic(collective, shape.hosts)};
  if (is_rooted(collective)) return traffic;
  const int crews_each = (shape.most + shape.fewest - 1) / shape.fewest;
  traffic.within.messages *= shape.hosts;
  traffic.between.messages *= crews_each;
  traffic.between.summed /= shape.fewest;
  if (is_sharded(collective)) {
    // The largest host's shares all cross its link once for each other host.
    traffic.between.volume = shape.most * (shape.hosts - 1.0) / shape.ranks;
  }
  return traffic;
}

LevelTraffic whole_levels(Collective collective, const Shape& shape) {
  if (collective != kAllReduce) return shares_levels(collective, shape);
  Traffic within = whole_traffic(collective, shape.most);
  within.hops = 2;
  return {within, whole_traffic(collective, shape.hosts)};
}

}  // namespace

// Both forms add each host's ranks in their order, and then the hosts in theirs.
std::vector<Form> hierarchical_forms() {
  return {{.algorithm = Algorithm::kHierarchical,
           .steps = whole,
           .traffic = whole_traffic,
           .levels = whole_levels,
           .fixed_order = true},
          {.algorithm = Algorithm::kHierarchical,
           .steps = in_shares,
           .traffic = shares_traffic,
           .levels = shares_levels,
           .fixed_order = true,
           .compresses = true,
           .has_halves = true}};
}

}  // namespace bucketline::algorithms
