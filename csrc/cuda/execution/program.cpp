#include "cuda/execution/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "schedule/staging.h"

namespace bucketline::cuda {
namespace {

bool uses_partial(const Step& step) {
  const auto is_partial = [](const Operand& in) { return in.buffer == Buffer::kPartial; };
  return step.store == Buffer::kPartial || std::ranges::any_of(step.operands, is_partial);
}

class Lowering {
 public:
  Lowering(const Schedule& schedule, const Topology& topology, MessageOptions options)
      : topology_(topology), options_(options) {
    program_.chunks = schedule.chunks;
    reserve_partials(schedule.steps);
    for (const Step& step : schedule.steps) {
      Action action;
      action.step = step;
      action.divisor = divisor_of(step, topology.size());
      read_operands(action);
      lay_out(action);
      program_.actions.push_back(std::move(action));
    }
  }

  Program take() { return std::move(program_); }

 private:
  Region reserve(size_t slots, size_t times = 1, bool in_arena = false) {
    size_t& taken = in_arena ? program_.arena_slots : program_.slots;
    const Region region{Buffer::kPartial, taken, slots, in_arena};
    taken += slots * times;
    return region;
  }

  // A partial sum lives until the round after its last step, when it may still be on its way.
  void reserve_partials(const std::vector<Step>& steps) {
    std::map<int, std::pair<int, int>> lives;
    for (const Step& step : steps) {
      if (!uses_partial(step)) continue;
      lives.try_emplace(step.chunk, step.round, 0).first->second.second = step.round + 1;
    }
    for (const auto& [chunk, life] : lives) {
      partials_[chunk] = reserve(kTicksPerRound * (life.second - life.first));
    }
  }

  Region region_of(Buffer buffer, int chunk) const {
    return buffer == Buffer::kPartial ? partials_.at(chunk) : Region{buffer};
  }

  void read_operands(Action& action) const {
    for (const Operand& operand : action.step.operands) {
      if (operand.is_local()) {
        action.local = region_of(operand.buffer, action.step.chunk);
        action.local_at = static_cast<int>(action.scales.size());
      } else {
        action.sources.push_back(operand.peer);
      }
      action.scales.push_back(static_cast<float>(scale_of(operand, action.step)));
    }
  }

  void lay_out(Action& action) {
    const Step& step = action.step;
    const bool encoded = options_.encoded && step.stage == Stage::kBetweenHosts;
    // A kernel wants its operands evenly spaced, so any that come by NCCL land in the arena too.
    const bool in_arena = options_.by_peers && std::ranges::any_of(action.sources, [&](int source) {
                            return topology_.hosts[source] == topology_.hosts[topology_.rank];
                          });
    const bool only_moves = step.operands.size() == 1 && !encoded;
    if (only_moves && action.local.is_used()) {
      action.outbox = action.local;
      action.result = region_of(step.store, step.chunk);
      action.has_kernel = action.result.is_used();
    } else if (only_moves && step.store == Buffer::kOutput && !in_arena) {
      action.inbox = action.outbox = Region{Buffer::kOutput};
    } else {
      action.has_kernel = true;
      if (!action.sources.empty())
        action.inbox = reserve(kTicksPerRound, action.sources.size(), in_arena);
      if (!encoded && step.store != Buffer::kNone) {
        action.result = region_of(step.store, step.chunk);
      } else if (!step.destinations.empty() || (encoded && action.local.is_used())) {
        action.result = reserve(kTicksPerRound);
      }
      action.outbox = action.result;
    }
  }

  const Topology& topology_;
  MessageOptions options_;
  Program program_;
  std::map<int, Region> partials_;
};

// Where a program takes the messages of `sender`, in their order.
std::deque<Region> inboxes_for(int sender, const Program& program) {
  std::deque<Region> inboxes;
  for (const Action& action : program.actions) {
    Region inbox = action.inbox;
    for (const int source : action.sources) {
      if (source == sender) inboxes.push_back(inbox);
      inbox.first_slot += inbox.slots;
    }
  }
  return inboxes;
}

}  // namespace

Program lower(const Form& form, const Request& request, const Topology& topology,
              MessageOptions options, std::optional<Stage> stage) {
  Program own;
  size_t most_slots = 0;
  size_t most_arena_slots = 0;
  std::vector<std::deque<Region>> inboxes;
  for (Topology each{0, topology.hosts}; each.rank < each.size(); ++each.rank) {
    const Schedule schedule = schedule_for(request, form, each, stage);
    Program program = Lowering(schedule, each, options).take();
    most_slots = std::max(most_slots, program.slots);
    most_arena_slots = std::max(most_arena_slots, program.arena_slots);
    inboxes.push_back(inboxes_for(topology.rank, program));
    if (each.rank == topology.rank) own = std::move(program);
  }
  for (Action& action : own.actions) {
    for (const int destination : action.step.destinations) {
      action.landings.push_back(inboxes[destination].at(0));
      inboxes[destination].pop_front();
    }
  }
  own.slots = most_slots;
  own.arena_slots = most_arena_slots;
  return own;
}

}  // namespace bucketline::cuda
