#pragma once

#include <cstdint>
#include <vector>

#include "base/topology.h"
#include "call/call.h"

namespace bucketline {

// An all-to-all's sizes differ by rank, so its signature cannot hold them. A small all-to-all goes
// first instead, in which every rank tells every other what it is about to send.
class SizeAgreement {
 public:
  explicit SizeAgreement(const Topology& topology) : topology_(topology) {}

  // The call to run before `all_to_all`.
  const Call& begin(const Call& all_to_all);
  // Once that has ended. Throws Error if this rank is sent another size than it expects. False if
  // the same has happened to some other rank, whose verdict is then on its way.
  bool conclude(const Call& all_to_all) const;

 private:
  struct Note {
    uint64_t count = 0;
    // Hashes of all that the sender sends, less those of all that it expects. Over all ranks they
    // cancel, unless some pair disagrees.
    uint64_t balance = 0;
  };

  const Topology& topology_;
  std::vector<Note> notes_;  // by peer: first those to send, and then in their place those received
  Call call_;
};

}  // namespace bucketline
