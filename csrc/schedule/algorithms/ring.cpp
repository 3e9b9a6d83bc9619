// The chunked ring: each share goes round once to be summed, and once more to be handed out.
#include "schedule/algorithms/algorithms.h"

namespace bucketline::algorithms {

Schedule ring(const Task& task) {
  // With one root there is one share, and its way round the ring is a chain.
  if (is_rooted(task.collective)) return chain(task);
  const int previous = task.wrap(task.rank - 1);
  const int next = task.wrap(task.rank + 1);
  const int turn = task.size - 1;  // the round in which a rank has its own share
  const int first = task.collective == Collective::kAllGather ? turn : 0;
  const int last = task.collective == Collective::kReduceScatter ? turn : 2 * turn;

  Schedule schedule{task.size, {}};
  for (int round = first; round <= last; ++round) {
    const Operand received = from(previous, round);
    const Operand own = local(Buffer::kInput);
    Step step{round - first, task.wrap(task.rank - 1 - round), {received, own}, Buffer::kNone, {}};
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
  return {hops, hops, hops / size, 0, true, (size - 1.0) / size};
}

}  // namespace bucketline::algorithms
