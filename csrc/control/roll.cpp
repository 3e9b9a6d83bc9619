#include "control/roll.h"

#include <algorithm>
#include <utility>

namespace bucketline {

Roll::Roll(int rank, std::vector<std::string> hostnames, Labels labels, size_t lanes)
    : rank_(rank),
      hostnames_(std::move(hostnames)),
      labels_(std::move(labels)),
      peers_(hostnames_.size(), {.report = {.lanes = std::vector<LaneView>(lanes)}}) {}

void Roll::hear(int peer, const Report& report, double time) {
  Peer& known = peers_[peer];
  known.report = report;
  known.asked_at.reset();
  if (report.reason != Report::Reason::kGoodbye) return;
  known.presence = Presence::kClosed;
  known.left_at = time;
}

void Roll::lose(int peer, double time) {
  if (peers_[peer].presence != Presence::kHere) return;
  peers_[peer].presence = Presence::kLost;
  peers_[peer].left_at = time;
}

std::vector<int> Roll::ask(double time) {
  std::vector<int> ranks =
      where([](const Peer& peer) { return peer.presence == Presence::kHere && !peer.asked_at; });
  for (const int rank : ranks) peers_[rank].asked_at = time;
  return ranks;
}

std::vector<int> Roll::unanswered() const {
  return where([](const Peer& peer) { return peer.asked_at.has_value(); });
}

std::vector<int> Roll::silent(double time) const {
  return where(
      [time](const Peer& peer) { return peer.asked_at && time - *peer.asked_at >= kAnswerWithin; });
}

std::string Roll::describe(const std::vector<int>& ranks) const {
  const std::string& first = hostnames_[ranks.front()];
  const bool together =
      std::ranges::all_of(ranks, [&](int rank) { return hostnames_[rank] == first; });
  return text(list_ranks(labels_.of(ranks)), " (on ", first, together ? ")" : " and elsewhere)");
}

}  // namespace bucketline
