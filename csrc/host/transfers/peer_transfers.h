#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/topology.h"
#include "call/operation.h"
#include "control/status.h"
#include "host/transfers/frame.h"
#include "transport/channel.h"

namespace bucketline {

// The sends to one peer and the receives from it, on a channel that no collective uses.
class PeerTransfers {
 public:
  PeerTransfers(const Topology& topology, std::unique_ptr<Channel> channel, size_t slot_bytes,
                LaneStatus& status);

  int peer() const { return channel_->peer(); }
  bool is_idle() const { return pending_.empty(); }
  // Whether the peer has posted a send with this key that no receive has matched.
  bool offers(const MatchKey& key) const { return announced_[kReceiving].contains(key); }

  void post(Operation& operation);
  // Goes as far as it can without waiting, up to a few blocks, and adds what has finished to
  // `ended`. True if anything moved. Throws ChannelFault, or Error for a mismatch, and then stands
  // still. If `listens`, it reads the peer's announcements even while it is idle.
  bool advance(bool listens, std::vector<Operation*>& ended);
  // Lets go of every operation, for good.
  void abandon(std::vector<Operation*>& ended);

  void arm(std::vector<pollfd>& descriptors);
  void disarm() { channel_->disarm(); }

 private:
  // This rank's part in a transfer.
  enum Side : uint8_t { kSending, kReceiving };
  struct Transfer {
    Operation* operation;
    Side side;
    Frame announcement;
    size_t block = 0;
    size_t done = 0;  // bytes

    const SpanList& memory() const { return operation->call.output; }
  };
  using Place = std::list<Transfer>::iterator;
  // The blocks that follow a frame.
  struct Burst {
    Place transfer{};
    size_t end = 0;
    bool is_open = false;

    static Burst of(Place transfer);
    size_t next_bytes() const { return std::min(transfer->block, end - transfer->done); }
  };

  void match(Place transfer, const Frame& theirs);
  void hear(const Frame& frame);
  void finish(Place transfer, std::vector<Operation*>& ended);
  bool receive_next(std::vector<Operation*>& ended);
  bool send_next();
  void send_frame(const Frame& frame);

  const Topology& topology_;
  std::unique_ptr<Channel> channel_;
  size_t slot_bytes_;
  LaneStatus& status_;
  std::optional<ChannelFault> fault_;  // met while idle, when it was of no concern
  std::optional<Failure> mismatch_;
  bool is_halted_ = false;

  std::list<Transfer> pending_;  // oldest first
  std::deque<Frame> unannounced_;
  // By this rank's side: its transfers that await the peer's, and the peer's that await its own.
  std::array<std::multimap<MatchKey, Place>, 2> unmatched_;
  std::array<std::multimap<MatchKey, Frame>, 2> announced_;
  std::multimap<MatchKey, Place> receiving_;
  std::multimap<uint64_t, Place> sending_;  // by lane; the lanes take turns
  uint64_t last_lane_ = 0;
  std::vector<Place> unflushed_;
  Burst incoming_;
  Burst outgoing_;
};

}  // namespace bucketline
