#include "transport/tcp/striping_policy.h"

#include <algorithm>

namespace bucketline {
namespace {

constexpr double kSecondsBetweenSamples = 0.01;
// Of sending, in seconds. Linux counts that time in ticks of up to 10 ms.
constexpr double kWindow = 0.1;
constexpr double kLeastGain = 1.4;
// Bytes a second. Above this, the one thread that sends is the limit rather than any cap.
constexpr double kFastestCappedFlow = 1.5e9;
constexpr int kTrialBackoff = 8;
constexpr int kFewestWindowsBetweenTrials = 64;
constexpr int kMostWindowsBetweenTrials = 4096;
// A rank that sends on more channels than this has enough flows already.
constexpr uint64_t kMostBusyChannels = 5;

uint64_t delivered_in(const StripingPolicy::Sample& sample) {
  uint64_t bytes = 0;
  for (const TcpProgress& connection : sample.connections) bytes += connection.delivered;
  return bytes;
}

}  // namespace

bool StripingPolicy::is_due(double time) {
  if (always_ || time < next_sample_at_) return false;
  next_sample_at_ = time + kSecondsBetweenSamples;
  return true;
}

void StripingPolicy::observe(const Sample& sample) {
  if (phase_ == Phase::kSwitching) {
    if (stripes() && !sample.can_stripe) return;
    phase_ = Phase::kDraining;
    start_ = sample;
    return;
  }
  // What was written the other way must have left before this way is measured.
  if (phase_ == Phase::kDraining) {
    if (delivered_in(sample) < start_.written) return;
    phase_ = Phase::kMeasuring;
    start_ = sample;
    return;
  }
  double busy = 0;
  for (size_t i = 0; i < kStripes; ++i) {
    busy = std::max(busy, sample.connections[i].busy - start_.connections[i].busy);
  }
  if (busy < kWindow) return;
  const bool is_among_few = kMostBusyChannels * (sample.written - start_.written) >=
                            sample.written_by_rank - start_.written_by_rank;
  if (is_among_few || stripes()) {
    conclude(static_cast<double>(delivered_in(sample) - delivered_in(start_)) / busy);
  }
  start_ = sample;
}

void StripingPolicy::conclude(double rate) {
  if (!is_trial_) {
    usual_rate_ = rate;
    windows_until_trial_ = std::max(0, windows_until_trial_ - 1);
    is_trial_ = windows_until_trial_ == 0 && (keeps_stripes_ || rate < kFastestCappedFlow);
    if (is_trial_) phase_ = Phase::kSwitching;
    return;
  }
  const bool gains = (keeps_stripes_ ? usual_rate_ / rate : rate / usual_rate_) >= kLeastGain;
  // One measurement may be a fluke, so a change is soon checked again.
  windows_between_trials_ = gains != keeps_stripes_ ? 0 : kTrialBackoff * windows_between_trials_;
  windows_between_trials_ =
      std::clamp(windows_between_trials_, kFewestWindowsBetweenTrials, kMostWindowsBetweenTrials);
  windows_until_trial_ = windows_between_trials_;
  keeps_stripes_ = gains;
  is_trial_ = false;
  phase_ = Phase::kSwitching;
}

}  // namespace bucketline
