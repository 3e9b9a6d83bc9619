#pragma once

#include <vector>

#include "call/cell_map.h"
#include "cuda/execution/fusion.h"
#include "cuda/execution/pipeline.h"
#include "schedule/averaging.h"

namespace bucketline::cuda {

// The start of a call with stages within a host: adds the residuals to the tensors, and divides
// those by the headroom. Any rank may hold a residual anywhere, from a call that was cut
// differently.
void take_up_residuals(const Call& call, const Averaging& averaging,
                       std::span<const kernels::Segment> segments, cudaStream_t stream);

// One window of a vector that travels in cells. The codec's kernels read and write the tensors
// where they lie, so only those that are not contiguous go through the fusion buffer. With stages
// within a host all do, since those send whole cells as they lie in memory.
class CompressedPayload final : public Payload {
 public:
  // They count cells.
  static std::vector<Window> windows(const Call& call, int chunks, const FusionBuffer& fusion);
  // The most that a cell takes of a slot.
  static size_t cell_room(const Call& call, const Averaging& averaging);

  CompressedPayload(const Call& call, const Window& window, const Slots& slots,
                    const FusionBuffer& fusion, Averaging averaging);
  void unfuse() const;

  size_t tiles() const override { return divide_up(window_.width, cells_per_tile_); }
  size_t bytes(const Step& step, size_t tile) const override;
  std::byte* address(const Region& region, int chunk, size_t tile) const override;
  bool is_settled(const Action& action, size_t tile) const override;
  void launch(const Action& action, size_t tile, cudaStream_t stream) override;

 private:
  size_t cells(int chunk, size_t tile) const;
  template <typename Visit>
  void for_each_part(int chunk, size_t skipped_cells, size_t cells, Visit visit) const;
  std::byte* room(int chunk, size_t skipped_cells) const;
  std::vector<kernels::Segment> segments(int chunk, size_t skipped_cells, size_t cells) const;
  void move(kernels::Direction direction) const;

  const Call& call_;
  Averaging averaging_;
  Window window_;
  Slots slots_;
  size_t cells_per_tile_;
  FusionBuffer fusion_;
  CellMap cell_map_;
};

}  // namespace bucketline::cuda
