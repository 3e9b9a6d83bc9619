#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "call/call.h"

namespace bucketline {

// A GPU's call as the host runs it: piece by piece, in slots of pinned memory. A stream advances
// `arrivals` when it has filled a slot, and waits on `credits` before it reads the result there.
// Both counters wrap around.
struct Pieces {
  bool is_ready() const {
    return static_cast<int32_t>(std::atomic_ref(*arrivals).load() - first - finished) > 0;
  }
  const Call& current() const { return calls[finished]; }
  // False after the last one.
  bool move_on() {
    std::atomic_ref(*credits).store(first + ++finished);
    return finished < calls.size();
  }
  // Ends the stream's waits for this call, whatever has become of it.
  void release() const { std::atomic_ref(*credits).store(first + calls.size()); }

  std::vector<Call> calls;
  bool in_stages = false;        // the GPUs run the stages within each host; see schedule/staging.h
  std::shared_ptr<void> memory;  // keeps the slots and the counters mapped
  uint32_t* arrivals = nullptr;
  uint32_t* credits = nullptr;
  uint32_t first = 0;  // what both counters read before this call
  uint32_t finished = 0;
};

}  // namespace bucketline
