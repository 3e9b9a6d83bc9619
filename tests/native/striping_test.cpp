// When a channel spreads its messages over several connections, on a pretended link.
#include <doctest/doctest.h>

#include <algorithm>

#include "transport/tcp/striping_policy.h"

namespace bucketline::testing {
namespace {

class Sender {
 public:
  // Sends for so long, and returns the share of that time in which it striped.
  double send(double seconds, double flows_that_fill_the_link, uint64_t busy_channels = 1) {
    constexpr size_t kMessage = size_t{256} * 1024;
    constexpr double kLinkRate = 1e8;
    double striped = 0;
    for (double time = 0; time < seconds;) {
      if (policy_.is_due(clock_)) policy_.observe(sample_);
      const size_t flows = policy_.stripes() ? kStripes : 1;
      const double share = std::min(1.0, static_cast<double>(flows) / flows_that_fill_the_link);
      const double taken = kMessage / (share * kLinkRate);
      for (size_t i = 0; i < flows; ++i) {
        sample_.connections[i].delivered += kMessage / flows;
        sample_.connections[i].busy += taken;
      }
      sample_.written += kMessage;
      sample_.written_by_rank += busy_channels * kMessage;
      time += taken;
      clock_ += taken;
      striped += flows > 1 ? taken : 0;
    }
    return striped / seconds;
  }

 private:
  double clock_ = 0;
  StripingPolicy policy_{false};
  StripingPolicy::Sample sample_{.can_stripe = true};
};

TEST_CASE("a channel stripes only while that gains") {
  Sender sender;
  CHECK(sender.send(10, 4) > 0.95);
  sender.send(120, 1);
  CHECK(sender.send(100, 1) < 0.01);
  sender.send(500, 2);
  CHECK(sender.send(100, 2) > 0.99);
  CHECK(Sender().send(10, 1.2) < 0.05);
}

TEST_CASE("a rank that sends to many peers opens no further connections") {
  CHECK(Sender().send(10, 4, 8) == 0);
}

}  // namespace
}  // namespace bucketline::testing
