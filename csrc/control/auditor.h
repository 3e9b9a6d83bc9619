#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/labels.h"
#include "control/messages.h"

namespace bucketline {

// Finds ranks whose calls on a GPU differ. The host's messages carry their call's signature, but a
// GPU's do not, and unequal calls can finish there on garbage. So each rank hashes a lane's calls,
// from its first on a GPU, and compares the hash with the next rank's once a second. A call itself
// sends nothing. The auditor has no sockets, threads or clock of its own.
class Auditor {
 public:
  struct Ruling {
    std::vector<std::pair<int, Audit>> questions;  // each with the rank to ask
    std::optional<Failure> failure;
  };

  Auditor(int rank, int world_size, Labels labels)
      : rank_(rank), labels_(std::move(labels)), has_left_(world_size) {}

  void record(uint32_t lane, const Signature& call);
  // About the call that the question is about, or the nearest that this rank knows.
  Audit answer(const Audit& question) const;
  // For the other ranks, when this one leaves.
  std::vector<Audit> last_words() const;

  void hear(int peer, const Audit& answer);
  void lose(int peer) { has_left_[peer] = true; }

  // Until is_settled(), the rulings question all ranks about the calls made so far.
  void ask_all();
  bool is_settled() const;
  Ruling rule(double time);

 private:
  struct Log {
    const Digest& nearest(uint64_t count) const;

    std::deque<Digest> recent;
    uint64_t calls_on_gpu = 0;
    // These three are counts of the host's calls and the GPU's together.
    uint64_t on_gpu_until = 0;
    uint64_t due_from_all = 0;
    std::vector<uint64_t> matched;  // by rank
    std::map<int, Digest> unread;   // answers, which may be about calls that this rank has not made
  };
  // A bisection for the first call in which this rank and `peer` differ.
  struct Search {
    uint32_t lane;
    int peer;
    uint64_t equal_until;
    Digest differing;  // the peer's
    uint64_t asked_about = 0;
    double asked_at = 0;
    std::map<int, Signature> calls{};  // at the end, each rank's, by its label
  };

  bool owes(const Log& log, int peer, uint64_t count) const;
  void compare(uint32_t lane, Log& log);
  void continue_search(Search& search, double time, Ruling& ruling);
  Failure conclude_search(const Search& search) const;

  int rank_;
  Labels labels_;
  std::vector<bool> has_left_;
  std::map<uint32_t, Log> logs_;
  std::optional<Search> search_;
  double next_routine_at_ = 0;
  double next_round_at_ = 0;
};

}  // namespace bucketline
