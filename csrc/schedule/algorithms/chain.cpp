// Linear Pipelining: the ranks form a chain that starts at the root, and blocks flow along it.
#include "schedule/algorithms/algorithms.h"

namespace bucketline::algorithms {
namespace {

Step reduce_towards_root(const Role& role, int depth) {
  const int behind = role.size - 1 - depth;
  Step step{.round = behind, .operands = {local(Buffer::kInput)}};
  if (behind > 0) step.operands.push_back(from(role.wrap(role.rank + 1), behind));
  if (depth > 0) step.destinations = {role.wrap(role.rank - 1)};
  if (depth == 0) step.store = Buffer::kOutput;
  return step;
}

Step spread_from_root(const Role& role, int depth, int first_round) {
  Step step = store(first_round + depth, 0, from(role.wrap(role.rank - 1)));
  if (depth == 0) step = {.round = first_round, .operands = {local(Buffer::kInput)}};
  if (depth < role.size - 1) step.destinations = {role.wrap(role.rank + 1)};
  return step;
}

}  // namespace

Schedule chain(const Role& role) {
  // A chain for each share, each starting at the share's owner, is a ring.
  if (is_sharded(role.collective)) return ring(role);
  const int depth = role.wrap(role.rank - role.root);
  if (role.collective == Collective::kBroadcast) {
    return {.steps = {spread_from_root(role, depth, 0)}};
  }

  Step inwards = reduce_towards_root(role, depth);
  if (role.collective == Collective::kReduce) return {.steps = {inwards}};
  // The two directions share no channel, so finished blocks return while later ones still arrive.
  if (depth > 0) return {.steps = {inwards, spread_from_root(role, depth, role.size - 1)}};
  inwards.destinations = {role.wrap(role.rank + 1)};
  return {.steps = {inwards}};
}

Traffic chain_traffic(Collective collective, int size) {
  if (is_sharded(collective)) return ring_traffic(collective, size);
  const double passes = is_rooted(collective) ? 1 : 2;
  const double hops = passes * (size - 1);
  // A rank in the middle sends in both passes, but one at an end in only one.
  const double sent = size > 2 ? passes : 1;
  return {.hops = hops,
          .messages = sent,
          .volume = sent,
          .summed = 1,
          .relays = hops - 1,
          .between_neighbours = true};
}

std::vector<Form> chain_forms() {
  return {{.algorithm = Algorithm::kChain,
           .steps = chain,
           .traffic = chain_traffic,
           .fixed_order = true}};
}

}  // namespace bucketline::algorithms
