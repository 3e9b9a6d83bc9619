// How the judge reasons about one call that stands still. Ranks are the group's own here, and only
// the texts and a Failure use their labels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "control/peer_table.h"

namespace bucketline {

struct Blame {
  std::vector<int> ranks;
  std::string reason;
};

// A call that this rank is in: the oldest of a lane, or the oldest transfer with one peer.
struct Stall {
  LaneView view;
  std::optional<size_t> lane;  // none for a transfer
  int peer = kAnySource;       // of a transfer
  double since = 0;            // when data last moved here

  std::string describe(const PeerTable& peers) const;
  std::string name_lane(const PeerTable& peers) const;
};

// This rank and those that it still reaches, if they rather than the others seem cut off: its own
// link is down, or most hosts are out of reach, or all ranks are.
std::optional<Blame> blame_own_side(const PeerTable& peers, double time);

// The ranks that have left without doing their part, once the call has had its grace.
std::optional<Blame> blame_departed(const Stall& stall, const PeerTable& peers, double time);

// Ranks that do not answer, which would explain any other rank's absence. A bystander's silence
// explains no transfer.
std::optional<Blame> blame_silent(const Stall& stall, const PeerTable& peers, double time);

// The ranks that have not made the call, or else those for which such a rank waits in a transfer.
// It goes by what they said last.
std::optional<Blame> blame_absent(const Stall& stall, const PeerTable& peers);

// For a wait that gives up while data may still move: the ranks that have not begun the lane's
// oldest call, and those that do not answer.
Blame blame_late(size_t lane, const LaneView& own, const PeerTable& peers, double time);

}  // namespace bucketline
