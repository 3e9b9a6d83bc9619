#include "transport/tcp/packing_policy.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace bucketline {
namespace {

// Bytes a second. Above this, dense floats take longer to pack and unpack than they save.
constexpr double kFastLink = 0.75e9;
// A message that is alone on a fast link gets a low rate too, for the round trip.
constexpr double kRoundTrip = 100e-6;

// Leaving zeros out costs a copy of the rest at each end.
bool has_many_zeros(const Outgoing& message) {
  constexpr size_t kGlances = 8;
  static constexpr std::array<std::byte, kLineBytes> kZeros{};
  size_t zeros = 0;
  for (size_t glance = 0; glance < kGlances; ++glance) {
    const size_t line = message.bytes / kLineBytes * glance / kGlances;
    zeros += std::memcmp(message.data + line * kLineBytes, kZeros.data(), kLineBytes) == 0 ? 1 : 0;
  }
  return zeros >= kGlances / 2;
}

}  // namespace

uint64_t delivery_rate(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_delivery_rate;
}

bool PackingPolicy::wants_rate(size_t bytes) {
  if (lossless_ != Lossless::kAuto) return false;
  // Asking costs a system call, so it is done less often while the answers agree.
  const size_t interval = std::abs(votes_) == kMostVotes ? 512 * 1024 : 32 * 1024;
  bytes_since_vote_ += bytes;
  return bytes_since_vote_ >= interval;
}

void PackingPolicy::observe(uint64_t rate, size_t bytes) {
  const auto size = static_cast<double>(bytes);
  const bool is_slow = size > static_cast<double>(rate) * (kRoundTrip + size / kFastLink);
  votes_ = std::clamp(votes_ + (is_slow ? 1 : -1), -kMostVotes, kMostVotes);
  bytes_since_vote_ = 0;
}

std::optional<Packing> PackingPolicy::choose(const Outgoing& message) const {
  if (lossless_ == Lossless::kNever || !message.packing || message.bytes < kSmallestPacked) {
    return std::nullopt;
  }
  if (lossless_ == Lossless::kAlways || votes_ > 0) return message.packing;
  return has_many_zeros(message) ? std::optional(Packing{}) : std::nullopt;
}

}  // namespace bucketline
