#include "cuda/execution/pipeline.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace bucketline::cuda {
namespace {

// Calls visit(action, tile) for what is at work at `tick`, in the schedule's order. That order
// pairs the messages between two ranks.
template <typename Visit>
void for_each_due(const Program& program, const Payload& payload, size_t tick, Visit visit) {
  const auto start = [](const Action& action) { return kTicksPerRound * action.step.round; };
  const auto is_over = [&](const Action& action) {
    return start(action) + payload.tiles() <= tick;
  };
  auto action = std::ranges::partition_point(program.actions, is_over);
  for (; action != program.actions.end() && start(*action) <= tick; ++action) {
    const size_t tile = tick - start(*action);
    if (payload.bytes(action->step, tile) > 0) visit(*action, tile);
  }
}

}  // namespace

void Pipeline::run(const Program& program, Payload& payload, const Slots& slots,
                   const WaitCheck& check) {
  if (program.actions.empty()) return;
  const size_t ticks = payload.tiles() + kTicksPerRound * (program.actions.back().step.round + 1);
  kernels_lag_ = true;
  for (size_t tick = 0; tick < ticks; ++tick) {
    collect_messages(program, payload, slots, tick);
    enqueue_messages(tick, check);
    launch_kernels(program, payload, tick);
  }
  await_kernels(SIZE_MAX);
}

void Pipeline::collect_messages(const Program& program, const Payload& payload, const Slots& slots,
                                size_t tick) {
  by_nccl_.clear();
  by_peers_.clear();
  const auto add = [&](const Message& message) {
    (peers_ != nullptr && peers_->reaches(message.peer) ? by_peers_ : by_nccl_).push_back(message);
  };
  const auto send = [&](const Action& action, size_t tile) {
    const int chunk = action.step.chunk;
    for (size_t i = 0; i < action.landings.size(); ++i) {
      const Region& landing = action.landings[i];
      add({true, action.step.destinations[i], payload.address(action.outbox, chunk, tile),
           payload.bytes(action.step, tile), landing.in_arena ? slots.offset(landing, tile) : 0});
    }
  };
  const auto receive = [&](const Action& action, size_t tile) {
    const int chunk = action.step.chunk;
    for (size_t i = 0; i < action.sources.size(); ++i) {
      std::byte* first = payload.address(action.inbox, chunk, tile);
      add({false, action.sources[i], first + i * action.inbox.slots * slots.bytes_each,
           payload.bytes(action.step, tile)});
    }
  };
  if (tick >= kTicksPerRound) for_each_due(program, payload, tick - kTicksPerRound, send);
  for_each_due(program, payload, tick, receive);
}

void Pipeline::enqueue_messages(size_t tick, const WaitCheck& check) {
  if (by_nccl_.empty() && by_peers_.empty()) return;
  await_kernels(tick);
  if (!by_peers_.empty()) peers_->enqueue(by_peers_, stream_);
  if (!by_nccl_.empty()) connection_.enqueue(by_nccl_, stream_, check);
  kernels_lag_ = true;
  if (std::ranges::all_of(by_peers_, &Message::is_send)) return;
  let_kernels_follow();
  peers_->await_arrivals(kernel_stream_);
}

void Pipeline::let_kernels_follow() {
  if (!std::exchange(kernels_lag_, false)) return;
  arrived_.record(stream_);
  arrived_.hold(kernel_stream_);
}

void Pipeline::launch_kernels(const Program& program, Payload& payload, size_t tick) {
  bool launched = false;
  for_each_due(program, payload, tick, [&](const Action& action, size_t tile) {
    if (!action.has_kernel || payload.is_settled(action, tile)) return;
    let_kernels_follow();
    payload.launch(action, tile, kernel_stream_);
    launched = true;
  });
  if (!launched) return;
  std::ranges::rotate(computed_, computed_.end() - 1);
  computed_.front().event.record(kernel_stream_);
  computed_.front().tick = tick;
  computed_.front().awaited = false;
}

// Waiting for the newest kernels that are due covers all before them.
void Pipeline::await_kernels(size_t tick) {
  bool covered = false;
  for (Computed& computed : computed_) {
    if (computed.awaited || computed.tick + kTicksPerRound > tick) continue;
    if (!covered) computed.event.hold(stream_);
    computed.awaited = covered = true;
  }
}

}  // namespace bucketline::cuda
