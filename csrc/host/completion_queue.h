#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

namespace bucketline {

// The tickets of watched operations, in the order in which those end. Every method is thread-safe.
class CompletionQueue {
 public:
  void add(uint64_t ticket) {
    std::unique_lock lock(mutex_);
    tickets_.push_back(ticket);
    lock.unlock();
    changed_.notify_one();
  }

  // Sleeps until there is one. After close() it gives those that are left, and then nothing.
  std::optional<uint64_t> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_ || !tickets_.empty(); });
    if (tickets_.empty()) return std::nullopt;
    const uint64_t ticket = tickets_.front();
    tickets_.pop_front();
    return ticket;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<uint64_t> tickets_;
  bool is_closed_ = false;
};

}  // namespace bucketline
