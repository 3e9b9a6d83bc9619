#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

#include "call/call.h"

namespace bucketline {

// Sends and receives with equal keys pair off in the order in which they were posted.
struct MatchKey {
  uint64_t lane = 0;
  uint64_t tag = 0;

  auto operator<=>(const MatchKey&) const = default;
};

inline MatchKey key_of(const Call& call) {
  return {static_cast<uint64_t>(call.request.lane), call.tag};
}

// What a channel for transfers carries. Each end announces every transfer that it posts, and data
// follows only once the sender has seen the receiver's announcement. So no data ever has to be put
// aside, and a transfer that is not matched yet holds up no other.
struct Frame {
  // NOLINTNEXTLINE(performance-enum-size): a smaller one would leave padding on the wire
  enum class Kind : uint32_t { kSend, kReceive, kData };

  static constexpr uint64_t kChannelTag = 0;
  static constexpr uint64_t kBlockChannelTag = 1;
  // A frame of kind kData is followed by this many blocks, or by the rest, of the oldest matched
  // transfer with its key. Announcements go between such bursts.
  static constexpr size_t kBurstBlocks = 16;

  Kind kind = Kind::kSend;
  uint32_t dtype = 0;
  uint64_t count = 0;
  MatchKey key;

  bool is_valid() const { return kind <= Kind::kData && dtype < kDTypeNames.size(); }
};

}  // namespace bucketline
