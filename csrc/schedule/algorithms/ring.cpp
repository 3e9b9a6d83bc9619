// The chunked ring: each share goes round once to be summed, and once more to be handed out.
#include "schedule/algorithms/algorithms.h"

namespace bucketline::algorithms {

Schedule ring(const Role& role) {
  // With one root there is one share, and its way round the ring is a chain.
  if (is_rooted(role.collective)) return chain(role);
  const int previous = role.wrap(role.rank - 1);
  const int next = role.wrap(role.rank + 1);
  const int turn = role.size - 1;  // the round in which a rank has its own share
  const int first = role.collective == Collective::kAllGather ? turn : 0;
  const int last = role.collective == Collective::kReduceScatter ? turn : 2 * turn;

  Schedule schedule{.chunks = role.size};
  for (int round = first; round <= last; ++round) {
    const Operand received = from(previous, round);
    const Operand own = local(Buffer::kInput);
    Step step{.round = round - first,
              .chunk = role.wrap(role.rank - 1 - round),
              .operands = {received, own}};
    if (round == first) step.operands = {own};
    if (round > turn) step.operands = {received};
    if (round >= turn) step.store = Buffer::kOutput;
    if (round < last) step.destinations = {next};
    schedule.steps.push_back(step);
  }
  return schedule;
}

Traffic ring_traffic(Collective collective, int size) {
  if (is_rooted(collective)) return chain_traffic(collective, size);
  const double hops = (is_sharded(collective) ? 1.0 : 2.0) * (size - 1);
  return {.hops = hops,
          .messages = hops,
          .volume = hops / size,
          .summed = (size - 1.0) / size,
          .between_neighbours = true};
}

std::vector<Form> ring_forms() {
  return {
      {.algorithm = Algorithm::kRing, .steps = ring, .traffic = ring_traffic, .has_halves = true}};
}

}  // namespace bucketline::algorithms
