#pragma once

#include <list>
#include <memory>
#include <vector>

#include "control/monitor.h"
#include "host/transfers/peer_transfers.h"

namespace bucketline {

// All of a rank's sends and receives. Only the engine's driver touches it.
class Transfers {
 public:
  // `channels` has one for each peer.
  Transfers(const Topology& topology, std::vector<std::unique_ptr<Channel>> channels,
            size_t slot_bytes, Monitor& monitor);

  void push(Operation& operation);
  bool is_idle() const { return busy_.empty() && from_anyone_.empty(); }

  // Adds the operations that have finished to `ended`, and tells the monitor of any fault. True if
  // anything moved.
  bool advance(std::vector<Operation*>& ended);
  // Lets go of every operation.
  void abandon(std::vector<Operation*>& ended);

  void arm(std::vector<pollfd>& descriptors);
  void disarm();

 private:
  void post(PeerTransfers& peer, Operation& operation);
  bool find_sources();
  // Those whose channels matter now.
  const std::vector<PeerTransfers*>& watched() const { return from_anyone_.empty() ? busy_ : all_; }

  Monitor& monitor_;
  std::vector<std::unique_ptr<PeerTransfers>> peers_;  // by rank
  std::vector<PeerTransfers*> all_;                    // the last one to be chosen comes last
  std::vector<PeerTransfers*> busy_;
  std::list<Operation*> from_anyone_;  // receives that have no source yet, oldest first
};

}  // namespace bucketline
