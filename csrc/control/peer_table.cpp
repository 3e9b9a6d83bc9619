#include "control/peer_table.h"

#include <algorithm>
#include <utility>

namespace bucketline {
namespace {

bool is_silent(const PeerTable::Peer& peer, double time) {
  return peer.asked_at && time - *peer.asked_at >= kAnswerWithin;
}

}  // namespace

PeerTable::PeerTable(int rank, std::vector<std::string> hostnames, Labels labels, size_t lanes,
                     std::vector<int> hosts)
    : rank_(rank),
      hostnames_(std::move(hostnames)),
      labels_(std::move(labels)),
      peers_(hostnames_.size(), {.report = {.lanes = std::vector<LaneView>(lanes)}}),
      hosts_(std::move(hosts)) {
  while (hosts_.size() < hostnames_.size()) {
    const auto first = std::ranges::find(hostnames_, hostnames_[hosts_.size()]);
    hosts_.push_back(static_cast<int>(first - hostnames_.begin()));
  }
}

void PeerTable::hear(int peer, const Report& report, double time) {
  Peer& known = peers_[peer];
  known.report = report;
  known.asked_at.reset();
  known.is_acknowledged = false;
  if (report.reason != Report::Reason::kGoodbye) return;
  known.presence = Presence::kClosed;
  known.left_at = time;
}

void PeerTable::lose(int peer, double time, bool is_unreachable) {
  Peer& known = peers_[peer];
  if (known.presence != Presence::kHere) return;
  known.presence = Presence::kLost;
  known.left_at = time;
  known.is_unreachable = is_unreachable;
  // A rank that has died must not pass for the silent one in a later failure.
  if (!is_unreachable) known.asked_at.reset();
}

std::vector<int> PeerTable::ask(double time) {
  std::vector<int> ranks =
      where([](const Peer& peer) { return peer.presence == Presence::kHere && !peer.asked_at; });
  for (const int rank : ranks) peers_[rank].asked_at = time;
  return ranks;
}

std::vector<int> PeerTable::unanswered() const {
  return where([](const Peer& peer) { return peer.asked_at.has_value(); });
}

std::vector<int> PeerTable::silent(double time) const {
  return where([time](const Peer& peer) { return is_silent(peer, time); });
}

std::vector<int> PeerTable::out_of_reach(double time) const {
  return where([time](const Peer& peer) {
    return peer.is_unreachable || (is_silent(peer, time) && !peer.is_acknowledged);
  });
}

std::string PeerTable::describe(const std::vector<int>& ranks) const {
  const std::string& first = hostnames_[ranks.front()];
  const bool together =
      std::ranges::all_of(ranks, [&](int rank) { return hostnames_[rank] == first; });
  return text(list_ranks(labels_.of(ranks)), " (on ", first, together ? ")" : " and elsewhere)");
}

}  // namespace bucketline
