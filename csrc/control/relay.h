#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "transport/descriptor.h"

namespace bucketline {

// Carries one group's failure to the other groups of this process, which must all label their ranks
// alike. Every method is thread-safe, but for the first join() after a fork.
class Relay {
 public:
  enum class News : uint8_t { kVerdict, kRaised };
  using Listener = std::function<void(News, const Failure&)>;

  void join(const void* group, Listener listener) {
    // A forked child starts afresh. Its parent's groups do not run here, and may hold the mutex.
    if (groups_->generation != fork_generation()) {
      std::ignore = std::exchange(groups_, std::make_unique<Groups>()).release();
    }
    const std::lock_guard lock(groups_->mutex);
    groups_->listeners[group] = std::move(listener);
  }
  // Once it returns, the group's listener is not running and is never called again.
  void leave(const void* group) {
    const std::lock_guard lock(groups_->mutex);
    groups_->listeners.erase(group);
  }
  void tell_all(News news, const Failure& failure) {
    const std::lock_guard lock(groups_->mutex);
    for (const auto& [group, listener] : groups_->listeners) listener(news, failure);
  }

 private:
  struct Groups {
    uint32_t generation = fork_generation();
    std::mutex mutex;
    std::map<const void*, Listener> listeners;
  };

  std::unique_ptr<Groups> groups_ = std::make_unique<Groups>();
};

}  // namespace bucketline
