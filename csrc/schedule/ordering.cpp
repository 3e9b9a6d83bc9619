#include "schedule/ordering.h"

#include <map>

namespace bucketline {

Ordering::Ordering(const Schedule& schedule) : waits_(schedule.steps.size()) {
  if (!schedule.pipelined) {
    for (size_t i = 1; i < waits_.size(); ++i) waits_[i] = {{i - 1, Until::kEnd}};
    return;
  }
  using Users = std::map<int, std::vector<size_t>>;
  Users receivers;
  Users senders;
  Users memory;
  Users partial;
  for (size_t i = 0; i < waits_.size(); ++i) {
    const Step& step = schedule.steps[i];
    Buffer read = Buffer::kNone;
    for (const Operand& operand : step.operands) {
      if (operand.is_local()) read = operand.buffer;
      if (!operand.is_local()) receivers[operand.peer].push_back(i);
    }
    for (const int peer : step.destinations) senders[peer].push_back(i);
    if (read != Buffer::kNone || step.store != Buffer::kNone) memory[step.chunk].push_back(i);
    if (read == Buffer::kPartial || step.store == Buffer::kPartial)
      partial[step.chunk].push_back(i);
  }
  for (const auto& [peer, users] : receivers) take_turns(users);
  for (const auto& [peer, users] : senders) take_turns(users);
  for (const auto& [chunk, users] : memory) {
    for (size_t i = 1; i < users.size(); ++i) {
      waits_[users[i]].push_back({users[i - 1], Until::kBlock});
    }
  }
  // Every tile uses the same scratch.
  for (const auto& [chunk, users] : partial) {
    waits_[users.front()].push_back({users.back(), Until::kPreviousTile});
  }
}

void Ordering::take_turns(const std::vector<size_t>& users) {
  if (users.size() == 1) return;
  waits_[users.front()].push_back({users.back(), Until::kPreviousTile});
  for (size_t i = 1; i < users.size(); ++i) {
    waits_[users[i]].push_back({users[i - 1], Until::kTile});
  }
}

}  // namespace bucketline
