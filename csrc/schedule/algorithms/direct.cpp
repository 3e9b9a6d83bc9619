// Data goes straight to whoever needs it: the whole vector in one exchange, or each share to its
// owner and then on. Both forms add the ranks' inputs in one fixed order, so they give equal bits.
#include "schedule/algorithms/algorithms.h"

namespace bucketline::algorithms {
namespace {

// Starts after this rank, so that the ranks do not all send to the same one first.
std::vector<int> others(const Task& task) {
  std::vector<int> ranks;
  for (int gap = 1; gap < task.size; ++gap) ranks.push_back(task.wrap(task.rank + gap));
  return ranks;
}

std::vector<Operand> all_inputs(const Task& task) {
  std::vector<Operand> operands(task.size);
  for (int rank = 0; rank < task.size; ++rank) {
    operands[rank] = rank == task.rank ? local(Buffer::kInput) : from(rank);
  }
  return operands;
}

// The step in which this rank comes by its own share, and passes it on.
Step own_share(const Task& task) {
  const bool is_root = task.rank == task.root;
  Step step{1, task.rank, all_inputs(task), Buffer::kOutput, others(task)};
  if (!reduces(task.collective)) step.operands = {local(Buffer::kInput)};
  if (task.collective == Collective::kReduceScatter) step.destinations = {};
  if (task.collective == Collective::kBroadcast) {
    if (is_root) step.store = Buffer::kNone;
    if (!is_root) step.operands = {from(task.root)};
    std::erase(step.destinations, task.root);
  } else if (task.collective == Collective::kReduce) {
    if (!is_root) step.store = Buffer::kNone;
    std::erase_if(step.destinations, [&](int rank) { return rank != task.root; });
  }
  return step;
}

}  // namespace

Schedule direct_whole(const Task& task) {
  if (is_sharded(task.collective)) return direct_shares(task);
  const bool is_root = task.rank == task.root;
  const Step send_to_all{0, 0, {local(Buffer::kInput)}, Buffer::kNone, others(task)};
  const Step combine{1, 0, all_inputs(task), Buffer::kOutput, {}};
  if (task.collective == Collective::kBroadcast) {
    return {1, {is_root ? send_to_all : Step{1, 0, {from(task.root)}, Buffer::kOutput, {}}}};
  }
  if (task.collective == Collective::kReduce) {
    return {1,
            {is_root ? combine : Step{0, 0, {local(Buffer::kInput)}, Buffer::kNone, {task.root}}}};
  }
  return {1, {send_to_all, combine}};
}

Schedule direct_shares(const Task& task) {
  const Collective collective = task.collective;
  const bool is_root = is_rooted(collective) && task.rank == task.root;
  const bool scatters = reduces(collective) || is_root;
  const bool gathers = collective == Collective::kReduce
                           ? is_root
                           : collective != Collective::kReduceScatter && !is_root;
  Schedule schedule{task.size, {}};
  for (const int owner : scatters ? others(task) : std::vector<int>{}) {
    schedule.steps.push_back({0, owner, {local(Buffer::kInput)}, Buffer::kNone, {owner}});
  }
  schedule.steps.push_back(own_share(task));
  for (const int owner : gathers ? others(task) : std::vector<int>{}) {
    schedule.steps.push_back({2, owner, {from(owner)}, Buffer::kOutput, {}});
  }
  return schedule;
}

Traffic direct_whole_traffic(Collective collective, int size) {
  if (is_sharded(collective)) return direct_shares_traffic(collective, size);
  return {1, size - 1.0, size - 1.0, 0, false, size - 1.0};
}

Traffic direct_shares_traffic(Collective collective, int size) {
  const double phases = is_sharded(collective) ? 1 : 2;
  const double sent = is_rooted(collective) ? 2.0 * (size - 1) : phases * (size - 1);
  return {phases, sent, sent / size, 0, false, (size - 1.0) / size};
}

}  // namespace bucketline::algorithms
