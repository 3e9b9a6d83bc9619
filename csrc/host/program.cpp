#include "host/program.h"

#include <algorithm>
#include <set>

namespace bucketline {

Program::Program(const Schedule& schedule, std::span<const std::unique_ptr<Channel>> lane_channels)
    : chunks(static_cast<size_t>(schedule.chunks)), ordering(schedule) {
  std::set<int> peers;
  for (const Step& step : schedule.steps) {
    Action& action = actions.emplace_back();
    action.chunk = step.chunk;
    action.store = step.store;
    action.divisor = divisor_of(step, static_cast<int>(lane_channels.size()));
    for (const Operand& operand : step.operands) {
      if (operand.is_local()) {
        action.read = operand.buffer;
        action.local_operand = action.sources.size();
      } else {
        peers.insert(operand.peer);
      }
      action.sources.push_back(operand.is_local() ? nullptr : lane_channels[operand.peer].get());
      action.scales.push_back(scale_of(operand, step));
    }
    for (const int peer : step.destinations) {
      Channel* channel = lane_channels[peer].get();
      action.destinations.push_back({channel, std::ranges::count(action.sources, channel) != 0});
      peers.insert(peer);
    }
    keeps_partial_sums |= step.store == Buffer::kPartial;
  }
  for (const int peer : peers) channels.push_back(lane_channels[peer].get());
}

}  // namespace bucketline
