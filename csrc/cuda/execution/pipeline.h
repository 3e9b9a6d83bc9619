#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "base/clock.h"
#include "cuda/execution/program.h"
#include "cuda/kernels/kernels.h"
#include "cuda/nccl/connection.h"
#include "cuda/peer/transport.h"
#include "cuda/runtime.h"

namespace bucketline::cuda {

// The data that a program runs on: what its chunks are, and what its kernels do to them.
class Payload {
 public:
  virtual ~Payload() = default;

  virtual size_t tiles() const = 0;
  // Of the message that carries a step's chunk. An empty one is skipped by sender and receiver
  // alike.
  virtual size_t bytes(const Step& step, size_t tile) const = 0;
  virtual std::byte* address(const Region& region, int chunk, size_t tile) const = 0;
  // Whether a kernel would only copy a chunk onto itself.
  virtual bool is_settled(const Action& action, size_t tile) const = 0;
  virtual void launch(const Action& action, size_t tile, cudaStream_t stream) = 0;
};

// A lane's scratch and its arena, cut into slots for one call.
struct Slots {
  std::byte* scratch = nullptr;
  std::byte* arena = nullptr;
  size_t bytes_each = 0;

  size_t offset(const Region& region, size_t tile) const {
    return (region.first_slot + tile % region.slots) * bytes_each;
  }
  std::byte* address(const Region& region, size_t tile) const {
    return (region.in_arena ? arena : scratch) + offset(region, tile);
  }
  kernels::Operands operands(const Action& action, size_t tile) const {
    return {static_cast<int>(action.step.operands.size()), action.local_at,
            action.inbox.is_used() ? address(action.inbox, tile) : nullptr,
            action.inbox.slots * bytes_each};
  }
};

// Runs programs on two streams. At each tick the lane's stream gets one group with every message
// of that tick, and a second stream gets the tick's kernels. Two rules order them:
//  - a tick's kernels wait for its group;
//  - a tick's group waits for the kernels of kTicksPerRound ticks before.
// The other half of a group's messages is in the same tick's group on every peer, so the ranks
// make progress even if the device runs each launch to its end before the next.
//
// Messages within a host take the peer transport, if there is one. Their receiver waits for them on
// the second stream, so that it offers the next tick's slots while they still travel.
class Pipeline {
 public:
  Pipeline(Connection& connection, cudaStream_t stream, cudaStream_t kernel_stream)
      : connection_(connection), stream_(stream), kernel_stream_(kernel_stream) {}

  // Null leaves all messages to NCCL.
  void use_peers(peer::Transport* peers) { peers_ = peers; }
  peer::Transport* peers() const { return peers_; }

  // Begins after the earlier work on the lane's stream, whose later work follows all of it.
  void run(const Program& program, Payload& payload, const Slots& slots, const WaitCheck& check);

 private:
  // The end of one tick's kernels.
  struct Computed {
    Event event;
    size_t tick = 0;
    bool awaited = true;
  };

  void collect_messages(const Program& program, const Payload& payload, const Slots& slots,
                        size_t tick);
  void enqueue_messages(size_t tick, const WaitCheck& check);
  void let_kernels_follow();
  void launch_kernels(const Program& program, Payload& payload, size_t tick);
  void await_kernels(size_t tick);

  Connection& connection_;
  peer::Transport* peers_ = nullptr;
  cudaStream_t stream_;
  cudaStream_t kernel_stream_;
  Event arrived_;
  bool kernels_lag_ = false;                       // behind work on the lane's stream
  std::array<Computed, kTicksPerRound> computed_;  // newest first
  std::vector<Message> by_nccl_;
  std::vector<Message> by_peers_;
};

}  // namespace bucketline::cuda
