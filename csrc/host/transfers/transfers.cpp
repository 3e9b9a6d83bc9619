#include "host/transfers/transfers.h"

#include <algorithm>
#include <utility>

namespace bucketline {

Transfers::Transfers(const Topology& topology, std::vector<std::unique_ptr<Channel>> channels,
                     size_t slot_bytes, Monitor& monitor)
    : monitor_(monitor), peers_(channels.size()) {
  for (auto& channel : channels) {
    if (!channel) continue;
    const int peer = channel->peer();
    peers_[peer] = std::make_unique<PeerTransfers>(topology, std::move(channel), slot_bytes,
                                                   monitor.transfers_with(peer));
    all_.push_back(peers_[peer].get());
  }
}

void Transfers::push(Operation& operation) {
  const int peer = operation.call.request.root;
  if (peer != kAnySource) return post(*peers_[peer], operation);
  if (from_anyone_.empty()) monitor_.transfers_with(kAnySource).start(operation.signature);
  from_anyone_.push_back(&operation);
}

void Transfers::post(PeerTransfers& peer, Operation& operation) {
  if (peer.is_idle()) busy_.push_back(&peer);
  operation.peer = peer.peer();
  peer.post(operation);
}

// A receive from any source becomes an ordinary one as soon as some peer announces a send for it.
bool Transfers::find_sources() {
  LaneStatus& status = monitor_.transfers_with(kAnySource);
  bool has_found = false;
  for (auto receive = from_anyone_.begin(); receive != from_anyone_.end();) {
    const MatchKey key = key_of((*receive)->call);
    const auto source = std::ranges::find_if(all_, [&](auto* peer) { return peer->offers(key); });
    if (source == all_.end()) {
      ++receive;
      continue;
    }
    post(**source, **receive);
    std::rotate(source, source + 1, all_.end());  // so that no sender starves the others
    receive = from_anyone_.erase(receive);
    status.finish();
    if (!from_anyone_.empty()) status.start(from_anyone_.front()->signature);
    has_found = true;
  }
  return has_found;
}

bool Transfers::advance(std::vector<Operation*>& ended) {
  bool moved = false;
  for (PeerTransfers* peer : watched()) {
    try {
      moved |= peer->advance(!from_anyone_.empty(), ended);
    } catch (const ChannelFault& fault) {
      monitor_.suspect(fault.peer, fault.what());
    } catch (const Error& mismatch) {
      monitor_.announce(mismatch.failure());
    }
  }
  std::erase_if(busy_, [](const PeerTransfers* peer) { return peer->is_idle(); });
  return find_sources() || moved;
}

void Transfers::abandon(std::vector<Operation*>& ended) {
  for (PeerTransfers* peer : std::exchange(busy_, {})) peer->abandon(ended);
  ended.insert(ended.end(), from_anyone_.begin(), from_anyone_.end());
  from_anyone_.clear();
}

void Transfers::arm(std::vector<pollfd>& descriptors) {
  for (PeerTransfers* peer : watched()) peer->arm(descriptors);
}

void Transfers::disarm() {
  for (PeerTransfers* peer : all_) peer->disarm();
}

}  // namespace bucketline
