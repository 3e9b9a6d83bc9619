#include "control/verdicts.h"

#include <algorithm>
#include <set>
#include <utility>

namespace bucketline {
namespace {

using Peer = Roll::Peer;
using Presence = Roll::Presence;

const char* verb(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

std::string describe_transfer(const Signature& call, const std::string& peer) {
  return text(call.describe(), call.collective == Collective::kSend ? " to " : " from ", peer);
}

// Those for whose absence the call cannot end.
std::vector<int> left_early(const Stall& stall, const Roll& roll) {
  std::vector<int> gone = roll.where([&](const Peer& peer) {
    if (peer.presence == Presence::kHere) return false;
    if (!stall.lane && stall.peer == kAnySource) return true;
    const LaneView& last = stall.lane ? peer.report.lanes[*stall.lane] : peer.report.transfers;
    return last.phase <= stall.view.phase;
  });
  if (stall.lane) return gone;
  // A receive from any source outlasts ranks that close, for as long as one is left.
  const bool is_alone = gone.size() + 1 == roll.size();
  std::erase_if(gone, [&](int rank) {
    if (stall.peer != kAnySource) return rank != stall.peer;
    return !is_alone && roll[rank].presence != Presence::kLost;
  });
  return gone;
}

std::optional<Blame> blame_absent_from_lane(size_t lane, const LaneView& own, const Roll& roll) {
  // Ranks still in an earlier call are themselves waiting.
  const auto is_absent = [&](const Peer& peer) {
    return peer.report.lanes[lane].phase < own.phase && !peer.report.lanes[lane].is_active();
  };
  std::vector<int> absent = roll.where([&](const Peer& peer) {
    const int awaited = peer.report.awaited_peer;
    return is_absent(peer) &&
           (awaited < 0 || awaited == roll.own_rank() || !is_absent(roll[awaited]));
  });
  if (absent.empty()) absent = roll.where(is_absent);
  if (absent.empty()) return std::nullopt;
  return Blame{absent,
               text(roll.describe(absent), verb(absent, " has", " have"), " not made the call")};
}

// This rank, the peer, the rank for which that one waits in a transfer, and so on.
std::vector<int> chain_of_waits(int peer, const Roll& roll) {
  std::vector<int> chain = {roll.own_rank(), peer};
  for (int next = roll[peer].report.awaited_peer; next >= 0 && std::ranges::count(chain, next) == 0;
       next = roll[next].report.awaited_peer) {
    chain.push_back(next);
  }
  return chain;
}

Blame blame_absent_from_transfer(int peer, const Roll& roll) {
  const int last = chain_of_waits(peer, roll).back();
  const Report& report = roll[last].report;
  std::string reason = roll.describe({peer});
  if (last != peer) reason += text(" waits in turn for ", roll.describe({last}), ", which");
  reason += " has not made the matching call";
  const auto lane = std::ranges::find_if(report.lanes, &LaneView::is_active);
  if (last == peer && report.transfers.is_active()) {
    const std::string here = list_ranks({roll.labels().of(roll.own_rank())});
    reason += text("; it is in ", describe_transfer(report.transfers.call, here));
  } else if (report.awaited_peer >= 0) {
    reason += text("; it waits for ", list_ranks({roll.labels().of(report.awaited_peer)}));
  } else if (lane != report.lanes.end()) {
    reason += text("; it is in ", lane->call.describe());
  }
  return {{last}, reason};
}

}  // namespace

std::string Stall::describe(const Roll& roll) const {
  if (!lane) {
    return describe_transfer(
        view.call, peer == kAnySource ? "any rank" : list_ranks({roll.labels().of(peer)}));
  }
  return text(view.call.describe(), ", call ", view.finished() + 1, " of ", name_lane(roll));
}

std::string Stall::name_lane(const Roll& roll) const {
  const size_t host_lanes = roll[0].report.lanes.size() / 2;
  const size_t index = lane.value_or(0);
  return text(index < host_lanes ? "lane " : "GPU lane ", index % host_lanes);
}

std::optional<Blame> blame_own_side(const Roll& roll, double time) {
  const std::vector<int> beyond = roll.out_of_reach(time);
  std::vector<int> side;
  std::set<int> near_hosts;
  for (int rank = 0; std::cmp_less(rank, roll.size()); ++rank) {
    if (roll[rank].presence != Presence::kHere || std::ranges::binary_search(beyond, rank))
      continue;
    side.push_back(rank);
    near_hosts.insert(roll.host_of(rank));
  }
  std::set<int> far_hosts;
  for (const int rank : beyond) {
    if (!near_hosts.contains(roll.host_of(rank))) far_hosts.insert(roll.host_of(rank));
  }
  const bool is_link_down = roll.is_own_link_down() && !far_hosts.empty();
  const bool is_alone = beyond.size() > 1 && beyond.size() + 1 == roll.size();
  if (!is_link_down && !is_alone && far_hosts.size() <= near_hosts.size()) return std::nullopt;
  return Blame{side, text(roll.describe(side),
                          verb(side, " hears from no other rank, and seems cut off",
                               " hear from no other rank, and seem cut off"),
                          is_link_down ? ": the link is down" : "")};
}

std::optional<Blame> blame_departed(const Stall& stall, const Roll& roll, double time) {
  const std::vector<int> gone = left_early(stall, roll);
  const auto is_missed = [&](int rank) {
    return time - std::max(roll[rank].left_at, stall.since) >= kLossGrace;
  };
  if (std::ranges::none_of(gone, is_missed)) return std::nullopt;
  // A death comes first: ranks that closed may have left because of it.
  std::vector<int> lost = gone;
  std::erase_if(lost, [&](int rank) { return roll[rank].presence != Presence::kLost; });
  if (std::ranges::any_of(lost, [&](int rank) { return roll[rank].is_unreachable; })) {
    if (auto own = blame_own_side(roll, time)) return own;
  }
  if (!lost.empty()) {
    return Blame{lost, text(roll.describe(lost),
                            stall.lane ? " died before finishing " : " died before its part in ",
                            stall.describe(roll))};
  }
  return Blame{gone, text(roll.describe(gone), " exited or closed the communicator without ",
                          stall.lane ? "making " : "matching ", stall.describe(roll))};
}

std::optional<Blame> blame_silent(const Stall& stall, const Roll& roll, double time) {
  if (auto own = blame_own_side(roll, time)) return own;
  std::vector<int> silent = roll.silent(time);
  if (stall.peer != kAnySource) {
    const std::vector<int> chain = chain_of_waits(stall.peer, roll);
    // In a collective, the last one waits for all ranks.
    if (std::ranges::none_of(roll[chain.back()].report.lanes, &LaneView::is_active)) {
      std::erase_if(silent, [&](int rank) { return std::ranges::count(chain, rank) == 0; });
    }
  }
  if (silent.empty()) return std::nullopt;
  return Blame{silent, text(roll.describe(silent), verb(silent, " does", " do"),
                            " not answer: stopped, frozen or cut off")};
}

std::optional<Blame> blame_absent(const Stall& stall, const Roll& roll) {
  if (stall.lane) return blame_absent_from_lane(*stall.lane, stall.view, roll);
  if (stall.peer == kAnySource) return Blame{{}, "no rank has made the matching call"};
  const Signature& theirs = roll[stall.peer].report.transfers.call;
  const bool is_matched = roll[stall.peer].report.transfers.is_active() &&
                          theirs.collective != stall.view.call.collective &&
                          theirs.cuts == stall.view.call.cuts;
  if (is_matched) return std::nullopt;
  return blame_absent_from_transfer(stall.peer, roll);
}

}  // namespace bucketline
