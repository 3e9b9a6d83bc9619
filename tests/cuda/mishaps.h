// For tests in which something is meant to go wrong.
#pragma once

#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "call/supervisor.h"

namespace bucketline::testing {

template <typename Exception, typename Action>
std::optional<Exception> thrown_by(Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error;
  }
  return std::nullopt;
}

template <typename Action>
Failure failure_of(Action action) {
  const std::optional<Error> error = thrown_by<Error>(action);
  if (!error) throw std::logic_error("nothing was thrown");
  return error->failure();
}

// What the stand-in or a comparison objects to, if anything.
template <typename Action>
std::string complaint_of(Action action) {
  const auto error = thrown_by<std::logic_error>(action);
  return error ? error->what() : "";
}

// Gives all ranks the first symptom at once, where the real one takes most of a second.
class HastySupervisor final : public Supervisor {
 public:
  void record(int /*lane*/, const Signature& /*call*/) override {}
  void audit() override {}
  void meet(int /*lane*/, const WaitCheck& /*check*/) override {}
  void device_started(int /*lane*/, const Signature& /*call*/) override {}
  void device_finished(int /*lane*/) override {}
  void suspect(const std::string& symptom) override {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = {FailureKind::kOther, symptom, {}};
  }
  std::optional<Failure> failure() const override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

 private:
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
};

}  // namespace bucketline::testing
