#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "transport/channel.h"
#include "transport/lossless.h"

namespace bucketline {

// Bytes a second that the network lately delivered on a TCP socket, or 0 if Linux does not say.
uint64_t delivery_rate(int socket);

// Decides how a connection's messages travel. With Lossless::kAuto it packs floats only while the
// link is slower than the codec, and otherwise leaves out zeros where a glance finds many.
class PackingPolicy {
 public:
  // Smaller messages always travel as they are.
  static constexpr size_t kSmallestPacked = 2048;

  explicit PackingPolicy(Lossless lossless) : lossless_(lossless) {}

  // Whether it is time to call observe(), before a message of so many bytes.
  bool wants_rate(size_t bytes);
  void observe(uint64_t rate, size_t bytes);

  // None for a message that should travel as it is.
  std::optional<Packing> choose(const Outgoing& message) const;

 private:
  // One rate says little, so each is a vote, and the balance is kept within this.
  static constexpr int kMostVotes = 8;

  Lossless lossless_;
  int votes_ = 0;  // for a slow link
  size_t bytes_since_vote_ = 0;
};

}  // namespace bucketline
