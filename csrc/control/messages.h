#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "control/status.h"

namespace bucketline {

// Where the sender's lanes stand, and why it says so.
struct Report {
  enum class Reason : uint8_t { kQuestion, kAnswer, kGoodbye };
  Reason reason = Reason::kAnswer;
  std::vector<LaneView> lanes;
  LaneView transfers{};       // with the rank that gets the report
  int32_t awaited_peer = -1;  // of a send or a receive for which a thread waits
};

// Stands for the first `count` calls of a lane.
struct Digest {
  uint64_t count = 0;
  uint64_t hash = 0;
  Signature last{};
};

// A question has only the count of the digest that it asks for.
struct Audit {
  uint32_t is_question = 0;
  uint32_t lane = 0;
  Digest digest{};
};

// The sender's caller has got this failure from another group, and so the sender may soon leave.
struct Cause {
  uint64_t calls = 0;  // that it had started in this group with the receiver
  Failure failure;
};

// What travels on a control connection: a length, a type, and one of these.
using ControlMessage = std::variant<Report, Failure, Audit, Cause>;

std::string serialize(const ControlMessage& message);

// Cuts a stream into messages, and trusts no length or value in it.
class MessageParser {
 public:
  // With labels, a failure may name ranks outside the group.
  MessageParser(int world_size, size_t lanes, bool has_labels = false)
      : world_size_(world_size),
        job_size_(has_labels ? std::numeric_limits<int>::max() : world_size),
        lanes_(lanes) {}

  void feed(std::span<const char> bytes) { pending_.append(bytes.data(), bytes.size()); }
  // The next whole message, if any. Throws Error for a malformed one.
  std::optional<ControlMessage> next();

 private:
  int world_size_;
  int job_size_;
  size_t lanes_;
  std::string pending_;
};

}  // namespace bucketline
