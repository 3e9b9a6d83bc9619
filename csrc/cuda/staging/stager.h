#pragma once

#include <memory>
#include <vector>

#include "call/cell_map.h"
#include "cuda/execution/executor.h"
#include "cuda/peer/arena.h"
#include "cuda/peer/stream_values.h"
#include "cuda/staging/layout.h"
#include "schedule/staging.h"

namespace bucketline::cuda {

// Runs one lane's calls through pinned memory and the host's engine. For each piece, the lane's
// stream
//
//   gathers it, sums it within the host, copies it to a slot, and advances `arrivals`,
//   and later waits on `credits`, copies the result back, hands it out, and scatters it.
//
// It fills all other slots in between, so the host sends while the stream copies. Each wait depends
// only on earlier work of that stream, here and on the other ranks. The engine ends the waits of a
// call that fails.
class Stager {
 public:
  // It waits for the device, as every allocation does.
  Stager(const Settings& settings, int lane, Proxy& proxy, Executor& executor, cudaStream_t stream);

  // `peers` may be null, as for the executor.
  void enqueue(const Operation& operation, peer::Transport* peers, const WaitCheck& check);

 private:
  // The chunks that some steps read and write.
  struct Access {
    Access(const Schedule& schedule, Collective collective);

    std::vector<bool> reads;   // of the input
    std::vector<bool> writes;  // of the output
  };

  std::byte* on_device(size_t piece) const;
  std::byte* on_host(size_t piece) const;
  void copy_slot(cudaMemcpyKind kind, const Piece::Stretches& side, const std::vector<bool>& chunks,
                 size_t piece) const;
  bool copy_directly(cudaMemcpyKind kind, const std::vector<Part>& parts, size_t piece) const;

  const Topology topology_;
  const Shape shape_;
  const size_t slot_bytes_;
  const int lane_;
  Proxy& proxy_;
  Executor& executor_;
  cudaStream_t stream_;
  peer::StreamValues values_;
  std::shared_ptr<Mapping> memory_;  // the slots, and then the counters
  PinnedMemory pinned_;
  uint32_t enqueued_ = peer::Counters::kStart;  // pieces
};

}  // namespace bucketline::cuda
