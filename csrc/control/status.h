#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "call/signature.h"

namespace bucketline {

// Where a lane stands, or the transfers with one peer, whose call is the oldest pending one.
struct LaneView {
  uint64_t phase = 0;     // twice the calls that it has finished, plus one while it is in another
  uint64_t progress = 0;  // changes whenever data moves
  Signature call;

  bool is_active() const { return phase % 2 == 1; }
  uint64_t finished() const { return phase / 2; }
  bool has_moved_since(const LaneView& before) const {
    return phase != before.phase || progress != before.progress;
  }
};

// One thread at a time writes it, with plain stores, and the monitor reads it. That is all that
// supervision costs a collective.
class alignas(64) LaneStatus {
 public:
  void start(const Signature& call) {
    const auto words = std::bit_cast<Words>(call);
    for (size_t i = 0; i < words.size(); ++i) call_[i].store(words[i], std::memory_order_release);
    bump(phase_);
  }
  void moved() { bump(progress_); }
  void finish() { bump(phase_); }
  void wait_on(int peer) { awaited_.store(peer, std::memory_order_relaxed); }

  // Any thread may count those who wait for transfers.
  void count_waiters(int change) { waiters_.fetch_add(change, std::memory_order_relaxed); }

  bool has_waiters() const { return waiters_.load(std::memory_order_relaxed) != 0; }
  uint64_t finished() const { return phase_.load(std::memory_order_relaxed) / 2; }
  int awaited() const { return awaited_.load(std::memory_order_relaxed); }

  LaneView view() const {
    while (true) {
      const uint64_t phase = phase_.load(std::memory_order_acquire);
      Words words{};
      for (size_t i = 0; i < words.size(); ++i) words[i] = call_[i].load(std::memory_order_acquire);
      if (phase_.load(std::memory_order_acquire) != phase) continue;
      const Signature call = phase % 2 == 1 ? std::bit_cast<Signature>(words) : Signature{};
      return {phase, progress_.load(std::memory_order_relaxed), call};
    }
  }

 private:
  using Words = std::array<uint64_t, 3>;

  static void bump(std::atomic<uint64_t>& counter) {
    counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  std::atomic<uint64_t> phase_{0};
  std::atomic<uint64_t> progress_{0};
  std::array<std::atomic<uint64_t>, 3> call_{};
  std::atomic<int> awaited_{-1};
  std::atomic<int> waiters_{0};
};

}  // namespace bucketline
