#include "transport/tcp/packing_policy.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

namespace bucketline {
namespace {

// Bytes a second. Above these, floats take longer to pack and unpack than they save.
constexpr double kFastForDenseFloats = 0.9e9;
constexpr double kFastForShortFloats = 1.4e9;
// A message that is alone on a fast link gets a low rate too, for the round trip.
constexpr double kRoundTrip = 30e-6;
constexpr size_t kBytesForAVote = size_t{32} * 1024;

// Whether at least half of a few lines of the message pass the test.
template <typename Test>
bool at_a_glance(const Outgoing& message, Test test) {
  constexpr size_t kGlances = 8;
  size_t passed = 0;
  for (size_t glance = 0; glance < kGlances; ++glance) {
    const size_t line = message.bytes / kLineBytes * glance / kGlances;
    passed += test(message.data + line * kLineBytes) ? 1 : 0;
  }
  return passed >= kGlances / 2;
}

bool is_zero(const std::byte* line) {
  static constexpr std::array<std::byte, kLineBytes> kZeros{};
  return std::memcmp(line, kZeros.data(), kLineBytes) == 0;
}

// As floats do that were computed in 16 bits.
bool has_empty_low_bytes(const std::byte* line) {
  return (line[0] | line[8] | line[16] | line[24]) == std::byte{};
}

}  // namespace

TcpProgress TcpProgress::of(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return {static_cast<double>(info.tcpi_delivery_rate),
          info.tcpi_unacked != 0 || info.tcpi_notsent_bytes != 0};
}

bool PackingPolicy::count(const Outgoing& message) {
  if (lossless_ != Lossless::kAuto) return false;
  last_bytes_ = message.bytes;
  bytes_since_glance_ += message.bytes;
  // Asking costs a system call, so it is done less often while the answers agree.
  const bool is_settled = std::abs(votes_) > kMostVotes / 2;
  if (message.bytes < kSmallestPacked ||
      bytes_since_glance_ < (is_settled ? 20 : 1) * kBytesForAVote) {
    return false;
  }
  bytes_since_glance_ = 0;
  has_short_floats_ = message.packing && at_a_glance(message, has_empty_low_bytes);
  return true;
}

void PackingPolicy::observe(double rate) {
  const auto size = static_cast<double>(last_bytes_);
  const double fast = has_short_floats_ ? kFastForShortFloats : kFastForDenseFloats;
  const bool is_slow = size > rate * (kRoundTrip + size / fast);
  votes_ = std::clamp(votes_ + (is_slow ? 1 : -1), -kMostVotes, kMostVotes);
}

std::optional<Packing> PackingPolicy::choose(const Outgoing& message) const {
  if (lossless_ == Lossless::kNever || !message.packing || message.bytes < kSmallestPacked) {
    return std::nullopt;
  }
  if (packs_floats()) return message.packing;
  // Leaving zeros out costs a copy of the rest at each end.
  return at_a_glance(message, is_zero) ? std::optional(Packing{}) : std::nullopt;
}

}  // namespace bucketline
