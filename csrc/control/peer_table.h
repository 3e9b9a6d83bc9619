#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/labels.h"
#include "control/messages.h"

namespace bucketline {

// Seconds. Together they keep every verdict but a timeout within one second.
inline constexpr double kAskAfter = 0.15;     // without movement, before the others are questioned
inline constexpr double kLossGrace = 0.4;     // for the calls in which a departed rank did its part
inline constexpr double kAnswerWithin = 0.5;  // a rank that takes longer counts as silent

// A busy host can keep a healthy rank silent for this long, so a timeout waits for its answer.
inline constexpr double kLongestPause = 1.25;
inline constexpr double kWarnOfSilenceAfter = 10;

// What a judge knows of the other ranks: who is still there, who answers, and what each said last.
class PeerTable {
 public:
  enum class Presence : uint8_t { kHere, kClosed, kLost };
  struct Peer {
    Report report;
    Presence presence = Presence::kHere;
    double left_at = 0;
    std::optional<double> asked_at{};  // while a question is open
    bool is_acknowledged = false;      // its host has acknowledged the open one
    bool is_unreachable = false;       // it is lost because its host stopped acknowledging
  };

  // Ranks of one host have the same number in `hosts`. Without those, the hostnames decide.
  PeerTable(int rank, std::vector<std::string> hostnames, Labels labels, size_t lanes,
            std::vector<int> hosts);

  int own_rank() const { return rank_; }
  size_t size() const { return peers_.size(); }
  const Peer& operator[](int rank) const { return peers_[rank]; }
  const Labels& labels() const { return labels_; }
  int host_of(int rank) const { return hosts_[rank]; }
  bool is_own_link_down() const { return is_own_link_down_; }

  void hear(int peer, const Report& report, double time);
  void lose(int peer, double time, bool is_unreachable);
  void note_acknowledged(int peer) { peers_[peer].is_acknowledged = true; }
  void note_own_link(bool is_down) { is_own_link_down_ = is_down; }
  // Opens a question to each rank that is here and has none open, and returns those ranks.
  std::vector<int> ask(double time);

  template <typename Predicate>
  std::vector<int> where(Predicate predicate) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank != rank_ && predicate(peers_[rank])) ranks.push_back(rank);
    }
    return ranks;
  }
  std::vector<int> unanswered() const;
  std::vector<int> silent(double time) const;
  std::vector<int> silent_beyond_a_pause(double time) const {
    return silent(time + kAnswerWithin - kLongestPause);
  }
  // Not even their hosts have been heard from.
  std::vector<int> out_of_reach(double time) const;

  // "ranks 2, 3 (on host)"
  std::string describe(const std::vector<int>& ranks) const;

 private:
  int rank_;
  std::vector<std::string> hostnames_;
  Labels labels_;
  std::vector<Peer> peers_;
  std::vector<int> hosts_;
  bool is_own_link_down_ = false;
};

}  // namespace bucketline
