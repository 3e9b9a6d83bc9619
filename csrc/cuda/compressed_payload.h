#pragma once

#include <vector>

#include "base/call.h"
#include "cuda/fusion.h"
#include "cuda/pipeline.h"
#include "schedule/shares.h"

namespace bucketline::cuda {

// A vector that travels in cells. The codec's kernels read and write the tensors where they lie, so
// only those that are not contiguous are packed.
class CompressedPayload final : public Payload {
 public:
  // In cells.
  static Shares shares_of(const Call& call, int world_size);

  CompressedPayload(const Call& call, int world_size, const Shares& shares, const Slots& slots,
                    FusionBuffer& fusion);
  void unpack() { move_strided(kernels::Direction::kUnpack); }

  size_t tiles() const override { return divide_up(shares_.each, cells_per_tile_); }
  size_t bytes(int chunk, size_t tile) const override;
  std::byte* address(const Place& place, int chunk, size_t tile) const override;
  bool is_settled(const Action& /*action*/, size_t /*tile*/) const override { return false; }
  void launch(const Action& action, size_t tile, cudaStream_t stream) override;

 private:
  size_t cells(int chunk, size_t tile) const;
  void move_strided(kernels::Direction direction);
  void cut_segments(size_t first, size_t count);

  const Call& call_;
  int world_size_;
  Shares shares_;
  Slots slots_;
  size_t cells_per_tile_;
  FusionBuffer& fusion_;
  std::vector<kernels::Segment> tensors_;   // placed in the whole padded vector
  std::vector<kernels::Segment> segments_;  // placed in one message
};

}  // namespace bucketline::cuda
