#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "control/judge.h"
#include "control/status.h"
#include "transport/descriptor.h"

namespace bucketline {

// The control path: a thread that answers the other ranks whatever this one is doing, puts what it
// sees before the Judge, and spreads the first failure to all. Every method is thread-safe.
class Monitor {
 public:
  // `on_failure` is called once, on any thread.
  Monitor(int rank, std::vector<std::string> hostnames, std::vector<Descriptor> connections,
          int lanes, Patience patience, std::function<void()> on_failure);
  ~Monitor() { close(); }

  LaneStatus& host_lane(size_t lane) { return lanes_[lane]; }
  LaneStatus& device_lane(size_t lane) { return lanes_[lanes_.size() / 2 + lane]; }

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  std::optional<Failure> failure() const;
  // Only the first failure counts.
  void fail(const Failure& failure);
  // `symptom` continues a sentence that starts with the rank.
  void suspect(int rank, const std::string& symptom);
  void shorten_timeout(double seconds) { longest_timeout_ = seconds; }
  // A warning that nobody takes within a moment goes to the standard error stream.
  std::optional<std::string> take_warning();

  // Tells the others how far this rank came, and ends the thread. Not for two threads at once.
  void close();

 private:
  struct Connection {
    Descriptor socket;
    MessageParser parser;
    std::string unsent;

    void flush();
  };

  void run();
  void exchange_messages();
  void receive_from(int peer);
  void consult_judge(double elapsed);
  void post(int peer, const ControlMessage& message);
  void spread(const Failure& failure);
  Report report(Report::Reason reason) const;

  std::vector<LaneStatus> lanes_;
  std::function<void()> on_failure_;
  Doorbell doorbell_;

  // The thread's own.
  std::vector<Connection> connections_;
  Judge judge_;
  bool has_spread_ = false;

  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  std::optional<std::pair<int, std::string>> suspicion_;
  std::optional<std::string> warning_;
  double warned_at_ = 0;

  std::atomic<double> longest_timeout_{std::numeric_limits<double>::infinity()};
  std::atomic<bool> failed_{false};
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

}  // namespace bucketline
