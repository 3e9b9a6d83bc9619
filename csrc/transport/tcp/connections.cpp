#include "transport/tcp/connections.h"

namespace bucketline {

bool TcpConnections::connect(size_t count, bool& moved) {
  if (ready_ >= count || !connector_) return ready_ >= count;
  if (!connector_->dials(peer())) connector_->admit();
  for (size_t stripe = ready_; stripe < count; ++stripe) {
    if (sockets_[stripe]) continue;
    if (auto made = connector_->take(key_of(stripe))) sockets_[stripe] = std::move(made->socket);
  }
  while (ready_ < count && sockets_[ready_]) ++ready_;
  moved |= connector_->take_movement();
  return ready_ == count;
}

void TcpConnections::arm(size_t count, std::vector<pollfd>& descriptors) const {
  for (size_t stripe = ready_; connector_ && stripe < count; ++stripe) {
    if (!sockets_[stripe]) connector_->arm(key_of(stripe), descriptors);
  }
}

}  // namespace bucketline
