// Linear Pipelining: the ranks form a chain that starts at the root, and blocks flow along it.
#include "schedule/algorithms/algorithms.h"

namespace bucketline::algorithms {
namespace {

Step reduce_towards_root(const Task& task, int depth) {
  const int behind = task.size - 1 - depth;
  Step step{behind, 0, {local(Buffer::kInput)}, Buffer::kNone, {}};
  if (behind > 0) step.operands.push_back(from(task.wrap(task.rank + 1), behind));
  if (depth > 0) step.destinations = {task.wrap(task.rank - 1)};
  if (depth == 0) step.store = Buffer::kOutput;
  return step;
}

Step spread_from_root(const Task& task, int depth, int first_round) {
  Step step{first_round + depth, 0, {from(task.wrap(task.rank - 1))}, Buffer::kOutput, {}};
  if (depth == 0) step = {first_round, 0, {local(Buffer::kInput)}, Buffer::kNone, {}};
  if (depth < task.size - 1) step.destinations = {task.wrap(task.rank + 1)};
  return step;
}

}  // namespace

Schedule chain(const Task& task) {
  // A chain for each share, each starting at the share's owner, is a ring.
  if (is_sharded(task.collective)) return ring(task);
  const int depth = task.wrap(task.rank - task.root);
  if (task.collective == Collective::kBroadcast) return {1, {spread_from_root(task, depth, 0)}};

  Step inwards = reduce_towards_root(task, depth);
  if (task.collective == Collective::kReduce) return {1, {inwards}};
  // The two directions share no channel, so finished blocks return while later ones still arrive.
  if (depth > 0) return {1, {inwards, spread_from_root(task, depth, task.size - 1)}};
  inwards.destinations = {task.wrap(task.rank + 1)};
  return {1, {inwards}};
}

Traffic chain_traffic(Collective collective, int size) {
  if (is_sharded(collective)) return ring_traffic(collective, size);
  const double passes = is_rooted(collective) ? 1 : 2;
  const double hops = passes * (size - 1);
  return {hops, passes, passes, hops - 1, true, 1};
}

}  // namespace bucketline::algorithms
