// The unpipelined binomial tree. A rank's parent is its distance from the root without the lowest
// set bit.
#include "schedule/algorithms/algorithms.h"

#include <algorithm>

namespace bucketline::algorithms {
namespace {

struct Node {
  const Role& role;
  int chunk;
  unsigned place;  // distance from the root

  // The children are at every smaller power of two.
  int reach() const { return 1 << (place == 0 ? levels(role.size) : std::countr_zero(place)); }
  int ranks_from_here() const { return role.size - static_cast<int>(place); }
};

void add_reduce(const Node& node, int first_round, Schedule& schedule) {
  const Role& role = node.role;
  const int round = first_round + levels(role.size) - std::popcount(node.place);
  Step step{.round = round, .chunk = node.chunk, .operands = {local(Buffer::kInput)}};
  for (int gap = 1; gap < std::min(node.reach(), node.ranks_from_here()); gap *= 2) {
    step.operands.push_back(
        from(role.wrap(role.rank + gap), std::min(gap, node.ranks_from_here() - gap)));
  }
  if (node.place == 0) step.store = Buffer::kOutput;
  if (node.place != 0) step.destinations = {role.wrap(role.rank - node.reach())};
  schedule.steps.push_back(step);
}

void add_broadcast(const Node& node, int first_round, Schedule& schedule) {
  const Role& role = node.role;
  int round = first_round + levels(role.size) - levels(node.reach());
  if (node.place != 0) {
    const Operand parent = from(role.wrap(role.rank - node.reach()));
    schedule.steps.push_back(store(round, node.chunk, parent));
  }
  for (int gap = node.reach() / 2; gap > 0; gap /= 2, ++round) {
    if (gap >= node.ranks_from_here()) continue;
    schedule.steps.push_back(send(round, node.chunk, Buffer::kOutput, role.wrap(role.rank + gap)));
  }
}

Schedule tree(const Role& role) {
  const bool sharded = is_sharded(role.collective);
  const int height = levels(role.size);
  Schedule schedule{.chunks = sharded ? role.size : 1, .pipelined = false};
  // A sharded collective is one tree for each share, in turn.
  for (int chunk = 0; chunk < schedule.chunks; ++chunk) {
    const int root = sharded ? chunk : role.root;
    const Node node{
        .role = role, .chunk = chunk, .place = static_cast<unsigned>(role.wrap(role.rank - root))};
    const int round = chunk * height;
    if (role.collective == Collective::kAllGather && node.place == 0) {
      schedule.steps.push_back(store(round, chunk, local(Buffer::kInput)));
    }
    if (reduces(role.collective)) add_reduce(node, round, schedule);
    if (!reduces(role.collective)) add_broadcast(node, round, schedule);
    if (role.collective == Collective::kAllReduce) add_broadcast(node, height, schedule);
  }
  return schedule;
}

Traffic tree_traffic(Collective collective, int size) {
  const double height = (collective == Collective::kAllReduce ? 2.0 : 1.0) * levels(size);
  const double hops = is_sharded(collective) ? height * size : height;
  return {.hops = hops, .messages = hops, .volume = height, .summed = 1.0 * levels(size)};
}

}  // namespace

std::vector<Form> tree_forms() {
  return {
      {.algorithm = Algorithm::kTree, .steps = tree, .traffic = tree_traffic, .fixed_order = true}};
}

}  // namespace bucketline::algorithms
