#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace bucketline {

// Carries one group's verdict to the other groups of this process, which must all label their ranks
// alike. Every method is thread-safe.
class Relay {
 public:
  using Listener = std::function<void(const Failure&)>;

  void join(const void* group, Listener listener) {
    const std::lock_guard lock(mutex_);
    listeners_[group] = std::move(listener);
  }
  // Once it returns, the group's listener is not running and is never called again.
  void leave(const void* group) {
    const std::lock_guard lock(mutex_);
    listeners_.erase(group);
  }
  void tell_all(const Failure& verdict) {
    const std::lock_guard lock(mutex_);
    for (const auto& [group, listener] : listeners_) listener(verdict);
  }

 private:
  std::mutex mutex_;
  std::map<const void*, Listener> listeners_;
};

}  // namespace bucketline
