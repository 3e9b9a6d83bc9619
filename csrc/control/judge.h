#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "control/peer_table.h"
#include "control/status.h"
#include "control/verdicts.h"

namespace bucketline {

// In seconds.
struct Timeouts {
  double call = 600;
  double warn_after = 60;
  double set_up = 600;
};

// Decides, from what this rank sees and hears, whether the job has failed and by whose fault.
// It has no sockets, threads or clock of its own.
//
// It relies on one property of the engine: no rank finishes a call before every rank that takes
// part has started the same call with the same signature.
class Judge {
 public:
  struct Ruling {
    std::vector<int> ask;  // ranks to question now
    std::optional<std::string> warning;
    std::optional<Failure> failure;
  };

  // The first half of the lanes are the host's, the second half a GPU's.
  Judge(int rank, std::vector<std::string> hostnames, size_t lanes, Timeouts timeouts,
        Labels labels = {}, std::vector<int> hosts = {});

  void hear(int peer, const Report& report);
  // The peer's control connection ended.
  void lose(int peer, bool is_unreachable = false) { peers_.lose(peer, time_, is_unreachable); }
  // The ranks that may be silent by the next ruling. The kernel knows whether their hosts have the
  // question, and whether this host's link is down.
  std::vector<int> overdue() const { return peers_.silent(time_ + kLongestTick); }
  void note_acknowledged(int peer) { peers_.note_acknowledged(peer); }
  void note_own_link(bool is_down) { peers_.note_own_link(is_down); }
  // Something went wrong with `peer`, or with this rank; the cause may lie elsewhere.
  void suspect(int peer, const std::string& symptom);
  // Another group's verdict. This one fails too if a rank that it blames is dead or silent here.
  void hear_relayed(const Failure& verdict);

  // Seconds in which this process has run. A suspension counts as one tick.
  double time() const { return time_; }
  double timeout() const { return timeouts_.call; }
  void set_timeout(double seconds) { timeouts_.call = seconds; }

  // `transfers` has a status for each peer. This rank's own is for receives from any source, and
  // its waiters wait for all peers.
  Ruling rule(double elapsed, std::span<const LaneStatus> lanes,
              std::span<const LaneStatus> transfers = {});

  // For a caller with a shorter timeout of its own: the next ruling questions all ranks, and
  // once they have answered or count as silent, explain_delay() says who holds the lane up.
  // inquire() returns the deadline for that on the clock of time().
  double inquire();
  bool has_answers_or_is_past(double deadline) const { return has_answers() || time_ >= deadline; }
  Failure explain_delay(size_t lane) const;

 private:
  struct Watch {
    Stall stall;
    double moved_anywhere_at = 0;
    std::optional<double> mismatched_at{};
    bool warned = false;
    bool is_overdue = false;
  };
  struct Suspicion {
    int peer;
    std::string symptom;
    double since;
  };
  struct RelayedVerdict {
    Failure verdict;
    double since;
  };

  bool has_answers() const { return !must_ask_ && peers_.unanswered() == peers_.silent(time_); }
  Failure failure_of(FailureKind kind, const Blame& blame) const;
  std::optional<Failure> find_mismatch(size_t lane);
  void warn_of_silence(const Stall& stall, Ruling& ruling);
  void rule_on_stall(Watch& watch, int awaited, Ruling& ruling);
  void rule_on(Watch& watch, const LaneStatus& status, Ruling& ruling);
  std::optional<Failure> rule_on(const Suspicion& suspicion) const;
  std::optional<Failure> rule_on(const RelayedVerdict& relayed) const;
  std::vector<int> choose_whom_to_ask();

  PeerTable peers_;
  Timeouts timeouts_;
  size_t lanes_;
  std::vector<Watch> watches_;  // of the lanes, and then of the transfers with each peer
  std::optional<Suspicion> suspicion_;
  std::optional<RelayedVerdict> relayed_;
  double time_ = 0;
  double next_question_at_ = 0;
  std::vector<int> warned_of_;  // ranks that a warning has named, and that are still silent
  bool must_ask_ = false;
};

}  // namespace bucketline
