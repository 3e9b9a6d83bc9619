#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "transport/tcp/connections.h"
#include "transport/tcp/progress.h"

namespace bucketline {

// Decides whether a channel spreads its large messages over several connections. That fills a link
// on which each flow is capped, and only costs system calls on any other. No kernel reports such a
// cap, so the policy measures the real traffic both ways, and repeats that trial ever more seldom.
class StripingPolicy {
 public:
  // Smaller messages always take one connection.
  static constexpr size_t kSmallestStriped = size_t{32} * 1024;

  struct Sample {
    std::array<TcpProgress, kStripes> connections{};
    uint64_t written = 0;          // bytes that the channel has handed to the kernel
    uint64_t written_by_rank = 0;  // and about as many for all of the rank's channels
    bool can_stripe = false;       // all connections stand
  };

  explicit StripingPolicy(bool always) : always_(always) {}

  bool stripes() const { return always_ || (keeps_stripes_ != is_trial_); }

  // Asked before a large message. True if it is time to observe(), which costs system calls.
  bool is_due(double time);
  void observe(const Sample& sample);

 private:
  enum class Phase : uint8_t { kSwitching, kDraining, kMeasuring };

  void conclude(double rate);

  bool always_;
  bool keeps_stripes_ = false;
  bool is_trial_ = false;  // of the other way
  Phase phase_ = Phase::kSwitching;
  Sample start_;  // of the phase
  double usual_rate_ = 0;
  int windows_between_trials_ = 1;
  int windows_until_trial_ = 1;
  double next_sample_at_ = 0;
};

}  // namespace bucketline
