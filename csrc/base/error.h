#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace bucketline {

enum class FailureKind : uint8_t { kOther, kPeer, kMismatch, kTimeout };

// Why a communicator stopped, and the ranks at fault.
struct Failure {
  FailureKind kind = FailureKind::kOther;
  std::string message;
  std::vector<int> ranks;
};

// Becomes bucketline.Error, or the subclass for its kind.
class Error : public std::runtime_error {
 public:
  explicit Error(Failure failure)
      : std::runtime_error(failure.message), failure_(std::move(failure)) {}
  explicit Error(std::string message) : Error({FailureKind::kOther, std::move(message), {}}) {}

  const Failure& failure() const { return failure_; }

 private:
  Failure failure_;
};

// Bad arguments, thrown before anything is sent.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// "rank 2" or "ranks 0, 1, 3", cut short for large jobs.
std::string list_ranks(const std::vector<int>& ranks);

// Throws an Error for the system call that just failed, with the cure where one is known.
[[noreturn]] void throw_system_error(const std::string& action);

}  // namespace bucketline
