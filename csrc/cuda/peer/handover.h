#pragma once

#include <array>
#include <map>
#include <vector>

#include "transport/descriptor.h"
#include "transport/setup/endpoint.h"
#include "transport/setup/handshake.h"

namespace bucketline::cuda::peer {

// Passes memory files between the ranks of a host, over Unix sockets. A socket stays open for as
// long as its receiver uses the sender's memory, and so also shows when a killed one no longer
// does.
class Handover {
 public:
  struct Address {
    std::array<char, 64> name;
    Secret secret;
  };

  Handover();

  const Address& address() const { return address_; }
  // Neither of these two waits, so all ranks must have sent before any receives.
  void send(int own_rank, const Descriptor& file, const Address& to);
  std::map<int, Descriptor> receive(int world_size);

  // Tells the senders that their memory is no longer used here.
  void give_back();
  // Blocks until every receiver has said the same, or has died.
  void await_return() const;

 private:
  Endpoint endpoint_;
  Address address_{};
  std::vector<Descriptor> lent_;
  std::vector<Descriptor> borrowed_;
};

}  // namespace bucketline::cuda::peer
