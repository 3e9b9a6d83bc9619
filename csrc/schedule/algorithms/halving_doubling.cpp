// Recursive halving, then doubling. At each level a rank exchanges with the ranks `gap` places to
// either side, which needs no special case for a world size that is no power of two. Seen from one
// share, that is a binomial tree around the share's owner; `place` is the distance from that owner.
#include "schedule/algorithms/algorithms.h"

#include <algorithm>

namespace bucketline::algorithms {
namespace {

// Leaves each share's sum with its owner, or for a reduce sends it on to the root.
void add_halving(const Task& task, int chunk, std::vector<Step>& steps) {
  const int place = task.wrap(task.rank - chunk);
  const auto terms = [&](int at, int gap) { return (task.size - at + 2 * gap - 1) / (2 * gap); };
  Buffer holder = Buffer::kInput;
  for (int round = 0, gap = 1 << (levels(task.size) - 1); gap > 0; ++round, gap /= 2) {
    const Operand own = local(holder, terms(place, gap));
    if (place >= gap) {
      steps.push_back({round, chunk, {own}, Buffer::kNone, {task.wrap(task.rank - gap)}});
      return;
    }
    if (place + gap >= task.size) continue;
    const Operand other = from(task.wrap(task.rank + gap), terms(place + gap, gap));
    holder = gap == 1 ? Buffer::kOutput : Buffer::kPartial;
    steps.push_back({round + 1, chunk, {own, other}, holder, {}});
  }
  if (task.collective == Collective::kReduce && task.rank != task.root) {
    steps.back().store = Buffer::kNone;
    steps.back().destinations = {task.root};
  }
}

void add_doubling(const Task& task, int chunk, int round, std::vector<Step>& steps) {
  const int place = task.wrap(task.rank - chunk);
  const auto needs = [&](int rank) {
    return task.collective != Collective::kBroadcast || rank != task.root;
  };
  for (int gap = 1; gap < task.size; ++round, gap *= 2) {
    const int ahead = task.wrap(task.rank + gap);
    if (place < gap && place + gap < task.size && needs(ahead)) {
      steps.push_back({round, chunk, {local(Buffer::kOutput)}, Buffer::kNone, {ahead}});
    } else if (place >= gap && place < 2 * gap && needs(task.rank)) {
      steps.push_back({round + 1, chunk, {from(task.wrap(task.rank - gap))}, Buffer::kOutput, {}});
    }
  }
}

// What moves a share between its owner and the caller's memory or the root.
void add_handover(const Task& task, int chunk, std::vector<Step>& steps) {
  const bool owns = task.rank == chunk;
  if (task.collective == Collective::kAllGather && owns) {
    steps.push_back({0, chunk, {local(Buffer::kInput)}, Buffer::kOutput, {}});
  }
  if (chunk == task.root) return;
  if (task.collective == Collective::kBroadcast && task.rank == task.root) {
    steps.push_back({0, chunk, {local(Buffer::kInput)}, Buffer::kNone, {chunk}});
  } else if (task.collective == Collective::kBroadcast && owns) {
    steps.push_back({1, chunk, {from(task.root)}, Buffer::kOutput, {}});
  } else if (task.collective == Collective::kReduce && task.rank == task.root) {
    steps.push_back({levels(task.size) + 1, chunk, {from(chunk)}, Buffer::kOutput, {}});
  }
}

}  // namespace

Schedule halving_doubling(const Task& task) {
  Schedule schedule{task.size, {}};
  for (int chunk = 0; chunk < task.size; ++chunk) {
    add_handover(task, chunk, schedule.steps);
    if (reduces(task.collective)) add_halving(task, chunk, schedule.steps);
    if (task.collective == Collective::kAllReduce) {
      add_doubling(task, chunk, levels(task.size), schedule.steps);
    } else if (!reduces(task.collective)) {
      add_doubling(task, chunk, is_rooted(task.collective) ? 1 : 0, schedule.steps);
    }
  }
  std::ranges::stable_sort(schedule.steps, {}, &Step::round);
  return schedule;
}

Traffic halving_doubling_traffic(Collective collective, int size) {
  const double phases = is_sharded(collective) ? 1 : 2;
  const double hops = is_rooted(collective) ? levels(size) + 1 : phases * levels(size);
  const double messages = is_rooted(collective) ? levels(size) + size - 1 : hops;
  return {hops, messages, phases * (size - 1) / size, 0, false, (size - 1.0) / size};
}

}  // namespace bucketline::algorithms
