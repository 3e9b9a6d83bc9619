#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "control/auditor.h"
#include "control/causes.h"
#include "control/judge.h"
#include "control/relay.h"
#include "control/status.h"
#include "transport/descriptor.h"

namespace bucketline {

// The control path: a thread that answers the other ranks whatever this one is doing, puts what it
// sees before the Judge, and spreads the first failure to all. Every method is thread-safe.
class Monitor {
 public:
  // `on_failure` is called once, on any thread.
  Monitor(int rank, std::vector<std::string> hostnames, Labels labels,
          std::vector<Descriptor> connections, int lanes, Timeouts timeouts,
          std::function<void()> on_failure, std::vector<int> hosts = {});
  ~Monitor() { close(); }

  LaneStatus& host_lane(size_t lane) { return lanes_[lane]; }
  LaneStatus& device_lane(size_t lane) { return lanes_[lanes_.size() / 2 + lane]; }
  LaneStatus& transfers_with(int peer) { return transfers_[peer == kAnySource ? rank_ : peer]; }
  // A thread begins to wait for a transfer with this peer. A negative number ends that.
  void note_awaited_peer(int peer) { awaited_peer_.store(peer, std::memory_order_relaxed); }

  // A lane's calls are audited from its first on a GPU. See auditor.h.
  bool is_audited(int lane) const {
    return (audited_.load(std::memory_order_relaxed) >> lane & 1U) != 0;
  }
  void record(int lane, const Signature& call);
  // Returns once all ranks have confirmed the calls so far, or after a failure or a second or two.
  void audit();

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  std::optional<Failure> failure() const;
  // Only the first failure counts.
  void fail(const Failure& failure);
  // Like fail(), but the other ranks are told first, so it takes a moment.
  void announce(const Failure& failure);
  // Like fail(), but nobody is told. For a rank that is about to close.
  void withdraw(const Failure& failure);
  // `reason` and `symptom` continue a sentence that starts with the rank.
  void blame_self(const std::string& reason, FailureKind kind = FailureKind::kPeer);
  void suspect(int rank, const std::string& symptom);
  // The failure is about to reach the caller, who may then leave the relay's other groups too.
  void note_raised();
  // Shares verdicts with the relay's other groups from now on. At most once.
  void join(std::shared_ptr<Relay> relay);

  // Asks the ranks who holds up a host lane, and waits a moment for their answers. Nothing fails.
  Failure explain_delay(size_t lane);

  void set_timeout(double seconds);
  void shorten_timeout(double seconds);
  // A warning that nobody takes within a moment goes to the standard error stream.
  std::optional<std::string> take_warning();

  // Ends the thread, tells the others how far this rank came, and waits until their hosts have
  // that. Not for two threads at once.
  void close(const WaitCheck& check = {});

 private:
  struct Connection {
    Descriptor socket;
    MessageParser parser;
    std::string unsent;
    bool is_unreachable = false;

    void flush();
    // The bytes that have come, or none once the connection has ended.
    std::optional<size_t> receive(std::span<char> bytes);
  };

  void await_rulings(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_over);
  void run();
  void exchange_messages();
  void receive_from(int peer);
  void hear(int peer, const Audit& audit);
  void hear(Relay::News news, const Failure& failure);
  void consult_judge(double elapsed);
  void probe_silent_peers();
  uint64_t calls_with(int peer, bool counts_unfinished) const;
  Failure trace_back(const Failure& verdict) const;
  void post_causes();
  void deliver_goodbyes(const WaitCheck& check);
  void post(int peer, const ControlMessage& message);
  void spread(const Failure& failure);
  void post_report(int peer, Report::Reason reason);

  int rank_;
  Labels labels_;
  std::vector<LaneStatus> lanes_;
  std::vector<LaneStatus> transfers_;
  std::function<void()> on_failure_;
  Doorbell doorbell_;

  std::vector<Connection> connections_;  // the thread's own

  mutable std::mutex mutex_;
  std::condition_variable judge_consulted_;
  Judge judge_;
  Auditor auditor_;
  Causes causes_;
  std::vector<std::pair<int, Cause>> unposted_causes_;
  std::shared_ptr<Relay> relay_;
  std::optional<Failure> failure_;  // set once, before `failed_`
  std::optional<Failure> announced_;
  std::optional<std::string> warning_;
  double warned_at_ = 0;

  std::atomic<int> awaited_peer_{-1};
  std::atomic<uint32_t> audited_{0};  // a bit for each lane
  std::atomic<bool> failed_{false};
  std::atomic<bool> has_spread_{false};
  std::atomic<bool> has_withdrawn_{false};
  std::atomic<bool> was_raised_{false};
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

}  // namespace bucketline
