#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "transport/descriptor.h"

namespace bucketline {

using Secret = std::array<uint8_t, 32>;

// The first bytes in each direction of every connection. The rank that dialled speaks first, and
// the other answers only once it has seen the job's secret.
struct Hello {
  Secret secret{};
  uint32_t rank = 0;
  uint32_t purpose = 0;  // 0 for the control connection, else one of a TCP channel's
};

// Nothing, unless the bytes are a whole Hello with this secret and numbers in range.
std::optional<Hello> parse_hello(std::span<const std::byte> bytes, const Secret& secret,
                                 int world_size, int last_purpose);

// Sends a Hello, and over a Unix socket the descriptors with it. False if the peer has gone.
bool send_hello(const Descriptor& socket, const Hello& hello, std::span<const int> descriptors);

// Collects a Hello from a socket that may deliver it in pieces, or never.
class HelloReader {
 public:
  enum class State : uint8_t { kIncomplete, kComplete, kClosed };

  State read(const Descriptor& socket);
  std::span<const std::byte> bytes() const { return bytes_; }
  std::vector<Descriptor>& descriptors() { return descriptors_; }

 private:
  std::array<std::byte, sizeof(Hello)> bytes_{};
  size_t arrived_ = 0;
  std::vector<Descriptor> descriptors_;
};

}  // namespace bucketline
