#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "control/messages.h"
#include "control/status.h"

namespace bucketline {

struct Patience {
  double timeout = 600;
  double warn_after = 60;
  double set_up = 600;
};

// Decides, from what this rank sees and hears, whether the job has failed and by whose fault.
// It has no sockets, threads or clock of its own.
//
// It relies on one property of the engine: no rank finishes a call before every rank has started
// the same call with the same signature.
class Judge {
 public:
  struct Ruling {
    std::vector<int> ask;  // ranks to question now
    std::optional<std::string> warning;
    std::optional<Failure> failure;
  };

  // The first half of the lanes are the host's, the second half a GPU's.
  Judge(int rank, std::vector<std::string> hostnames, size_t lanes, Patience patience);

  void hear(int peer, const Report& report);
  // The peer's control connection ended.
  void lose(int peer);
  // Something went wrong with `peer`, or with this rank; the cause may lie elsewhere.
  void suspect(int peer, const std::string& symptom);

  void shorten_timeout(double seconds) { patience_.timeout = std::min(patience_.timeout, seconds); }

  Ruling rule(double elapsed, std::span<const LaneStatus> lanes);

 private:
  enum class Presence : uint8_t { kHere, kClosed, kLost };
  struct Peer {
    std::vector<LaneView> lanes;
    Presence presence = Presence::kHere;
    double left_at = 0;
    std::optional<double> asked_at;  // while a question is open
  };
  struct Watch {
    LaneView view;
    double moved_here_at = 0;
    double moved_anywhere_at = 0;
    std::optional<double> mismatched_at;
    bool warned = false;
  };
  struct Suspicion {
    int peer;
    std::string symptom;
    double since;
  };
  struct Blame {
    std::vector<int> ranks;
    std::string reason;
  };

  template <typename Predicate>
  std::vector<int> peers_where(Predicate predicate) const;
  std::vector<int> silent_peers() const;
  std::string describe_ranks(const std::vector<int>& ranks) const;
  std::string describe_call(size_t lane) const;

  std::optional<Failure> find_departure(size_t lane) const;
  std::optional<Failure> find_mismatch(size_t lane);
  Blame blame_for_stall(size_t lane) const;
  void rule_on_stall(size_t lane, int awaited, Ruling& ruling);
  std::optional<Failure> rule_on(const Suspicion& suspicion) const;
  std::vector<int> choose_whom_to_ask();

  int rank_;
  std::vector<std::string> hostnames_;
  Patience patience_;
  std::vector<Peer> peers_;
  std::vector<Watch> watches_;
  std::optional<Suspicion> suspicion_;
  double time_ = 0;
  double next_question_at_ = 0;
};

}  // namespace bucketline
