#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/labels.h"
#include "transport/channel.h"
#include "transport/lossless.h"
#include "transport/setup/endpoint.h"
#include "transport/setup/handshake.h"

namespace bucketline {

struct Member {
  std::string hostname;  // for messages only
  int host = 0;          // the lowest rank with which it can share memory
  std::string local_name;
  std::string ip;
  int port = 0;
};

// Who is in the job, and how to reach them. Everything but `rank` is the same on all ranks.
struct Roster {
  int rank = 0;
  std::vector<Member> members;
  Secret secret{};
  int lanes = 1;
  bool shares_memory = true;  // within a host
  Labels labels{};
  Lossless lossless = Lossless::kAuto;

  // Between two ranks: one for each lane, and a last one for sends and receives.
  int channels() const { return lanes + 1; }
  int size() const { return static_cast<int>(members.size()); }
  bool shares_host(int peer) const { return members[peer].host == members[rank].host; }
  bool uses_shm(int peer) const { return shares_memory && shares_host(peer); }
};

// A rank's connections to all the others. The entries for the rank itself are empty.
struct Mesh {
  std::shared_ptr<Doorbell> doorbell = std::make_shared<Doorbell>();
  std::vector<Descriptor> control;                              // by peer
  std::vector<std::vector<std::unique_ptr<Channel>>> channels;  // by their number, then by peer
  std::shared_ptr<WireBytes> wire_bytes = std::make_shared<WireBytes>();  // to other hosts
};

// Dials every lower rank while it admits every higher one.
Mesh connect_mesh(const Endpoint& endpoint, const Roster& roster, size_t slot_bytes, double timeout,
                  const WaitCheck& check);

}  // namespace bucketline
