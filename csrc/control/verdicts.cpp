#include "control/verdicts.h"

#include <algorithm>
#include <set>
#include <utility>

namespace bucketline {
namespace {

using Peer = PeerTable::Peer;
using Presence = PeerTable::Presence;

const char* verb(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

std::string describe_transfer(const Signature& call, const std::string& peer) {
  return text(call.describe(), call.collective == Collective::kSend ? " to " : " from ", peer);
}

// Those for whose absence the call cannot end.
std::vector<int> left_early(const Stall& stall, const PeerTable& peers) {
  std::vector<int> gone = peers.where([&](const Peer& peer) {
    if (peer.presence == Presence::kHere) return false;
    if (!stall.lane && stall.peer == kAnySource) return true;
    const LaneView& last = stall.lane ? peer.report.lanes[*stall.lane] : peer.report.transfers;
    return last.phase <= stall.view.phase;
  });
  if (stall.lane) return gone;
  // A receive from any source outlasts ranks that close, for as long as one is left.
  const bool is_alone = gone.size() + 1 == peers.size();
  std::erase_if(gone, [&](int rank) {
    if (stall.peer != kAnySource) return rank != stall.peer;
    return !is_alone && peers[rank].presence != Presence::kLost;
  });
  return gone;
}

// The ranks that are in no call of the lane, and have not come as far as `phase`.
std::vector<int> absent_from_lane(size_t lane, uint64_t phase, const PeerTable& peers) {
  const auto is_absent = [&](const Peer& peer) {
    return peer.report.lanes[lane].phase < phase && !peer.report.lanes[lane].is_active();
  };
  const std::vector<int> absent = peers.where([&](const Peer& peer) {
    const int awaited = peer.report.awaited_peer;
    return is_absent(peer) &&
           (awaited < 0 || awaited == peers.own_rank() || !is_absent(peers[awaited]));
  });
  return absent.empty() ? peers.where(is_absent) : absent;
}

std::string describe_absence(const std::vector<int>& absent, const PeerTable& peers) {
  return text(peers.describe(absent), verb(absent, " has", " have"), " not made the call");
}

// This rank, the peer, the rank for which that one waits in a transfer, and so on.
std::vector<int> chain_of_waits(int peer, const PeerTable& peers) {
  std::vector<int> chain = {peers.own_rank(), peer};
  for (int next = peers[peer].report.awaited_peer;
       next >= 0 && std::ranges::count(chain, next) == 0; next = peers[next].report.awaited_peer) {
    chain.push_back(next);
  }
  return chain;
}

Blame blame_absent_from_transfer(int peer, const PeerTable& peers) {
  const int last = chain_of_waits(peer, peers).back();
  const Report& report = peers[last].report;
  std::string reason = peers.describe({peer});
  if (last != peer) reason += text(" waits in turn for ", peers.describe({last}), ", which");
  reason += " has not made the matching call";
  const auto lane = std::ranges::find_if(report.lanes, &LaneView::is_active);
  if (last == peer && report.transfers.is_active()) {
    const std::string here = list_ranks({peers.labels().of(peers.own_rank())});
    reason += text("; it is in ", describe_transfer(report.transfers.call, here));
  } else if (report.awaited_peer >= 0) {
    reason += text("; it waits for ", list_ranks({peers.labels().of(report.awaited_peer)}));
  } else if (lane != report.lanes.end()) {
    reason += text("; it is in ", lane->call.describe());
  }
  return {{last}, reason};
}

// The ranks that this one still reaches, itself included, and those whose hosts it does not.
struct Partition {
  std::vector<int> near;
  std::vector<int> far;
  size_t near_hosts = 0;
  size_t far_hosts = 0;
};

Partition partition_of(const PeerTable& peers, double time) {
  std::vector<int> far = peers.out_of_reach(time);
  std::vector<int> near;
  std::set<int> hosts;
  for (int rank = 0; std::cmp_less(rank, peers.size()); ++rank) {
    if (peers[rank].presence != Presence::kHere || std::ranges::binary_search(far, rank)) continue;
    near.push_back(rank);
    hosts.insert(peers.host_of(rank));
  }
  const size_t near_hosts = hosts.size();
  for (const int rank : far) hosts.insert(peers.host_of(rank));
  return {std::move(near), std::move(far), near_hosts, hosts.size() - near_hosts};
}

}  // namespace

std::string Stall::describe(const PeerTable& peers) const {
  if (!lane) {
    return describe_transfer(
        view.call, peer == kAnySource ? "any rank" : list_ranks({peers.labels().of(peer)}));
  }
  return text(view.call.describe(), ", call ", view.finished() + 1, " of ", name_lane(peers));
}

std::string Stall::name_lane(const PeerTable& peers) const {
  const size_t host_lanes = peers[0].report.lanes.size() / 2;
  const size_t index = lane.value_or(0);
  return text(index < host_lanes ? "lane " : "GPU lane ", index % host_lanes);
}

std::optional<Blame> blame_own_side(const PeerTable& peers, double time) {
  const auto [side, beyond, near_hosts, far_hosts] = partition_of(peers, time);
  const bool is_link_down = peers.is_own_link_down() && far_hosts != 0;
  const bool is_alone = beyond.size() > 1 && beyond.size() + 1 == peers.size();
  if (!is_link_down && !is_alone && far_hosts <= near_hosts) return std::nullopt;
  return Blame{side, text(peers.describe(side),
                          verb(side, " hears from no other rank, and seems cut off",
                               " hear from no other rank, and seem cut off"),
                          is_link_down ? ": the link is down" : "")};
}

std::optional<Blame> blame_departed(const Stall& stall, const PeerTable& peers, double time) {
  const std::vector<int> gone = left_early(stall, peers);
  const auto is_missed = [&](int rank) {
    return time - std::max(peers[rank].left_at, stall.since) >= kLossGrace;
  };
  if (std::ranges::none_of(gone, is_missed)) return std::nullopt;
  // A death comes first: ranks that closed may have left because of it.
  std::vector<int> lost = gone;
  std::erase_if(lost, [&](int rank) { return peers[rank].presence != Presence::kLost; });
  if (std::ranges::any_of(lost, [&](int rank) { return peers[rank].is_unreachable; })) {
    if (auto own = blame_own_side(peers, time)) return own;
  }
  if (!lost.empty()) {
    return Blame{lost, text(peers.describe(lost),
                            stall.lane ? " died before finishing " : " died before its part in ",
                            stall.describe(peers))};
  }
  return Blame{gone, text(peers.describe(gone), " exited or closed the communicator without ",
                          stall.lane ? "making " : "matching ", stall.describe(peers))};
}

std::optional<Blame> blame_silent(const Stall& stall, const PeerTable& peers, double time) {
  if (auto own = blame_own_side(peers, time)) return own;
  std::vector<int> silent = peers.silent(time);
  if (stall.peer != kAnySource) {
    const std::vector<int> chain = chain_of_waits(stall.peer, peers);
    // In a collective, the last one waits for all ranks.
    if (std::ranges::none_of(peers[chain.back()].report.lanes, &LaneView::is_active)) {
      std::erase_if(silent, [&](int rank) { return std::ranges::count(chain, rank) == 0; });
    }
  }
  if (silent.empty()) return std::nullopt;
  Blame blame{silent, text(peers.describe(silent), verb(silent, " does", " do"),
                           " not answer: stopped, frozen or cut off")};
  // The other side of an even split sees the same, so neither can tell whose link has failed.
  const Partition partition = partition_of(peers, time);
  if (partition.far_hosts == partition.near_hosts) {
    blame.reason +=
        text("; half of the hosts are out of reach, so it may be ", peers.describe(partition.near),
             " that ", verb(partition.near, "is", "are"), " cut off instead");
  }
  return blame;
}

std::optional<Blame> blame_absent(const Stall& stall, const PeerTable& peers) {
  if (stall.lane) {
    // Nothing has moved for long, so ranks that are still in an earlier call are themselves stuck.
    const std::vector<int> absent = absent_from_lane(*stall.lane, stall.view.phase, peers);
    if (absent.empty()) return std::nullopt;
    return Blame{absent, describe_absence(absent, peers)};
  }
  if (stall.peer == kAnySource) return Blame{{}, "no rank has made the matching call"};
  const Signature& theirs = peers[stall.peer].report.transfers.call;
  const bool is_matched = peers[stall.peer].report.transfers.is_active() &&
                          theirs.collective != stall.view.call.collective &&
                          theirs.cuts == stall.view.call.cuts;
  if (is_matched) return std::nullopt;
  return blame_absent_from_transfer(stall.peer, peers);
}

Blame blame_late(size_t lane, const LaneView& own, const PeerTable& peers, double time) {
  // The call may still be queued on this rank, too.
  const uint64_t in_the_call = 2 * own.finished() + 1;
  std::vector<int> absent = absent_from_lane(lane, in_the_call, peers);
  std::vector<int> behind = peers.where([&](const Peer& peer) {
    return peer.report.lanes[lane].phase < in_the_call && peer.report.lanes[lane].is_active();
  });
  // What a silent rank said last is out of date.
  const std::vector<int> silent = peers.silent(time);
  const auto is_silent = [&](int rank) { return std::ranges::binary_search(silent, rank); };
  std::erase_if(absent, is_silent);
  std::erase_if(behind, is_silent);

  Blame blame;
  const auto add = [&](const std::vector<int>& ranks, const std::string& reason) {
    blame.reason += blame.ranks.empty() ? reason : "; " + reason;
    blame.ranks.insert(blame.ranks.end(), ranks.begin(), ranks.end());
  };
  if (!absent.empty()) add(absent, describe_absence(absent, peers));
  if (!behind.empty()) {
    add(behind,
        text(peers.describe(behind), verb(behind, " is", " are"), " still in an earlier call"));
  }
  if (!silent.empty()) add(silent, "no answer comes from " + peers.describe(silent));
  if (blame.ranks.empty()) blame.reason = "all ranks are at work on it, or on a call before it";
  return blame;
}

}  // namespace bucketline
