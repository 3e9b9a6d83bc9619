#pragma once

#include <cstddef>
#include <cstdint>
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
};

// What travels on a control connection: a length, a type, and one of these.
using ControlMessage = std::variant<Report, Failure>;

std::string serialize(const ControlMessage& message);

// Cuts a stream into messages, and trusts no length or value in it.
class MessageParser {
 public:
  MessageParser(int world_size, size_t lanes) : world_size_(world_size), lanes_(lanes) {}

  void feed(std::span<const char> bytes) { pending_.append(bytes.data(), bytes.size()); }
  // The next whole message, if any. Throws Error for a malformed one.
  std::optional<ControlMessage> next();

 private:
  int world_size_;
  size_t lanes_;
  std::string pending_;
};

}  // namespace bucketline
