// The unpipelined binomial tree. A rank's parent is its distance from the root without the lowest
// set bit.
#include "schedule/algorithms/algorithms.h"

#include <algorithm>

namespace bucketline::algorithms {
namespace {

struct Node {
  const Task& task;
  int chunk;
  unsigned place;  // distance from the root

  // The children are at every smaller power of two.
  int reach() const { return 1 << (place == 0 ? levels(task.size) : std::countr_zero(place)); }
  int ranks_from_here() const { return task.size - static_cast<int>(place); }
};

void add_reduce(const Node& node, int first_round, Schedule& schedule) {
  const Task& task = node.task;
  const int round = first_round + levels(task.size) - std::popcount(node.place);
  Step step{round, node.chunk, {local(Buffer::kInput)}, Buffer::kNone, {}};
  for (int gap = 1; gap < std::min(node.reach(), node.ranks_from_here()); gap *= 2) {
    step.operands.push_back(
        from(task.wrap(task.rank + gap), std::min(gap, node.ranks_from_here() - gap)));
  }
  if (node.place == 0) step.store = Buffer::kOutput;
  if (node.place != 0) step.destinations = {task.wrap(task.rank - node.reach())};
  schedule.steps.push_back(step);
}

void add_broadcast(const Node& node, int first_round, Schedule& schedule) {
  const Task& task = node.task;
  int round = first_round + levels(task.size) - levels(node.reach());
  if (node.place != 0) {
    const Operand parent = from(task.wrap(task.rank - node.reach()));
    schedule.steps.push_back({round, node.chunk, {parent}, Buffer::kOutput, {}});
  }
  for (int gap = node.reach() / 2; gap > 0; gap /= 2, ++round) {
    if (gap >= node.ranks_from_here()) continue;
    schedule.steps.push_back(
        {round, node.chunk, {local(Buffer::kOutput)}, Buffer::kNone, {task.wrap(task.rank + gap)}});
  }
}

}  // namespace

Schedule tree(const Task& task) {
  const bool sharded = is_sharded(task.collective);
  const int height = levels(task.size);
  Schedule schedule{sharded ? task.size : 1, {}, false};
  // A sharded collective is one tree for each share, in turn.
  for (int chunk = 0; chunk < schedule.chunks; ++chunk) {
    const int root = sharded ? chunk : task.root;
    const Node node{task, chunk, static_cast<unsigned>(task.wrap(task.rank - root))};
    const int round = chunk * height;
    if (task.collective == Collective::kAllGather && node.place == 0) {
      schedule.steps.push_back({round, chunk, {local(Buffer::kInput)}, Buffer::kOutput, {}});
    }
    if (reduces(task.collective)) add_reduce(node, round, schedule);
    if (!reduces(task.collective)) add_broadcast(node, round, schedule);
    if (task.collective == Collective::kAllReduce) add_broadcast(node, height, schedule);
  }
  return schedule;
}

Traffic tree_traffic(Collective collective, int size) {
  const double height = (collective == Collective::kAllReduce ? 2.0 : 1.0) * levels(size);
  const double hops = is_sharded(collective) ? height * size : height;
  return {hops, hops, height, 0, false, 1.0 * levels(size)};
}

}  // namespace bucketline::algorithms
