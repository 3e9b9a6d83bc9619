#pragma once

#include <atomic>
#include <cstdint>

namespace bucketline {

// When a TCP channel packs what it sends. A receiver takes either kind of message.
enum class Lossless : uint8_t { kAuto, kAlways, kNever };

// What some channels have sent so far. Any thread may read it.
struct WireBytes {
  std::atomic<uint64_t> sent{0};
  std::atomic<uint64_t> unpacked{0};  // what that would have been without packing
};

}  // namespace bucketline
