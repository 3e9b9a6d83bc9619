#pragma once

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "transport/setup/connector.h"

namespace bucketline {

// The connections over which a TCP channel can spread a message.
inline constexpr size_t kStripes = 4;

// A channel's connections, each made when it is first needed. Only striped messages use any but the
// first.
class TcpConnections {
 public:
  // The connections have the purposes from `first`'s on.
  TcpConnections(std::shared_ptr<Connector> connector, Connector::Key first)
      : connector_(std::move(connector)), first_(first) {}
  // One that stands, and no way to make more.
  TcpConnections(int peer, Descriptor socket) : first_{peer}, ready_(1) {
    sockets_[0] = std::move(socket);
  }

  int peer() const { return first_.peer; }
  int operator[](size_t stripe) const { return sockets_[stripe].get(); }
  size_t ready() const { return ready_; }
  bool can_grow() const { return connector_ != nullptr; }

  // Works on the first `count`, without waiting. True once they all stand.
  bool connect(size_t count, bool& moved);
  void arm(size_t count, std::vector<pollfd>& descriptors) const;

 private:
  Connector::Key key_of(size_t stripe) const {
    return {first_.peer, first_.purpose + static_cast<uint32_t>(stripe)};
  }

  std::shared_ptr<Connector> connector_;
  Connector::Key first_;
  std::array<Descriptor, kStripes> sockets_;
  size_t ready_ = 0;  // these stand, from the first on
};

}  // namespace bucketline
