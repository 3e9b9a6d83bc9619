#pragma once

#include <string>
#include <vector>

#include "base/labels.h"
#include "transport/lossless.h"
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
  bool always_stripes = false;  // for tests, whose links never gain from it

  // Between two ranks: one for each lane, and a last one for sends and receives.
  int channels() const { return lanes + 1; }
  int size() const { return static_cast<int>(members.size()); }
  bool shares_host(int peer) const { return members[peer].host == members[rank].host; }
  bool uses_shm(int peer) const { return shares_memory && shares_host(peer); }
};

}  // namespace bucketline
