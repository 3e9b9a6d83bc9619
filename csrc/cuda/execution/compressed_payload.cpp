#include "cuda/execution/compressed_payload.h"

#include <algorithm>

#include "call/codec_format.h"
#include "cuda/execution/exact_payload.h"

namespace bucketline::cuda {

void take_up_residuals(const Call& call, const Averaging& averaging,
                       std::span<const kernels::Segment> segments, cudaStream_t stream) {
  const kernels::CodecStep add{.compression = call.request.compression,
                               .dtype = call.dtype,
                               .operands = {.count = 1, .local_at = 0},
                               .stores = true,
                               .divisor = averaging.headroom,
                               .limit = residual_limit(call.request.compression, averaging.ranks)};
  kernels::run_codec(add, segments, stream);
}

std::vector<Window> CompressedPayload::windows(const Call& call, int chunks,
                                               const FusionBuffer& fusion) {
  const size_t widest = fusion.bytes / (chunks * kCellElements * size_of(call.dtype));
  return cut_into_windows(CellMap(call).shares(chunks), chunks, widest, 1);
}

size_t CompressedPayload::cell_room(const Call& call, const Averaging& averaging) {
  return averaging.in_levels ? kCellElements * size_of(call.dtype)
                             : cell_bytes(call.request.compression);
}

CompressedPayload::CompressedPayload(const Call& call, const Window& window, const Slots& slots,
                                     const FusionBuffer& fusion, Averaging averaging)
    : call_(call),
      averaging_(averaging),
      window_(window),
      slots_(slots),
      cells_per_tile_(slots.bytes_each / cell_room(call, averaging)),
      fusion_(fusion),
      cell_map_(call) {
  move(kernels::Direction::kFuse);
  if (!averaging_.in_levels) return;
  std::vector<kernels::Segment> all;
  for (int chunk = 0; chunk < window_.chunks; ++chunk) {
    const auto own = segments(chunk, 0, window_.length(chunk));
    all.insert(all.end(), own.begin(), own.end());
  }
  take_up_residuals(call, averaging_, all, fusion_.stream);
}

void CompressedPayload::unfuse() const {
  move(kernels::Direction::kUnfuse);
}

std::byte* CompressedPayload::room(int chunk, size_t skipped_cells) const {
  return fusion_.memory +
         (chunk * window_.width + skipped_cells) * kCellElements * size_of(call_.dtype);
}

// Calls visit(part, index of its tensor, its first element within these cells).
template <typename Visit>
void CompressedPayload::for_each_part(int chunk, size_t skipped_cells, size_t cells,
                                      Visit visit) const {
  const size_t unit = size_of(call_.dtype);
  const size_t first_cell = window_.start(chunk) + skipped_cells;
  cell_map_.for_each_run_of_cells(first_cell, cells, [&](const CellMap::Run& run) {
    const Span& tensor = call_.output.spans()[run.tensor];
    const size_t offset = run.offset * unit;
    std::byte* fused = tensor.is_contiguous() && !averaging_.in_levels
                           ? tensor.data + offset
                           : room(chunk, skipped_cells) + run.position * unit;
    visit(Part{&tensor, offset, run.count * unit, fused}, run.tensor, run.position);
  });
}

std::vector<kernels::Segment> CompressedPayload::segments(int chunk, size_t skipped_cells,
                                                          size_t cells) const {
  const std::vector<Span>& residuals = call_.residual.spans();
  std::vector<kernels::Segment> segments;
  for_each_part(chunk, skipped_cells, cells, [&](const Part& part, size_t index, size_t first) {
    segments.push_back(
        {.tensor = part.fused,
         .residual = residuals.empty() ? nullptr : residuals[index].data + part.offset,
         .first = first,
         .count = part.bytes / size_of(call_.dtype)});
  });
  return segments;
}

void CompressedPayload::move(kernels::Direction direction) const {
  if (!averaging_.in_levels && std::ranges::all_of(call_.output.spans(), &Span::is_contiguous))
    return;
  std::vector<Part> parts;
  for (int chunk = 0; chunk < window_.chunks; ++chunk) {
    for_each_part(chunk, 0, window_.length(chunk),
                  [&](const Part& part, size_t, size_t) { parts.push_back(part); });
  }
  move_parts(direction, parts, {}, fusion_.stream);
}

size_t CompressedPayload::cells(int chunk, size_t tile) const {
  return window_.length(chunk, tile * cells_per_tile_, cells_per_tile_);
}

size_t CompressedPayload::bytes(const Step& step, size_t tile) const {
  const bool is_encoded = step.stage == Stage::kBetweenHosts;
  return cells(step.chunk, tile) *
         (is_encoded ? cell_bytes(call_.request.compression) : cell_room(call_, averaging_));
}

std::byte* CompressedPayload::address(const Region& region, int chunk, size_t tile) const {
  if (region.buffer == Buffer::kPartial) return slots_.address(region, tile);
  return room(chunk, tile * cells_per_tile_);
}

// A rank that is alone on its host has nothing to add to its input.
bool CompressedPayload::is_settled(const Action& action, size_t /*tile*/) const {
  return action.step.stage == Stage::kFirst && action.sources.empty();
}

void CompressedPayload::launch(const Action& action, size_t tile, cudaStream_t stream) {
  const Step& step = action.step;
  if (step.stage != Stage::kBetweenHosts) {
    return launch_exact(*this, action, tile, slots_, call_.dtype, ReduceOp::kSum, stream);
  }
  const kernels::CodecStep codec{
      .compression = call_.request.compression,
      .dtype = call_.dtype,
      .operands = slots_.operands(action, tile),
      .cells = cells(step.chunk, tile),
      .encoded = action.result.is_used() ? slots_.address(action.result, tile) : nullptr,
      .stores = step.store == Buffer::kOutput,
      .divisor = step.operands.size() > 1 ? averaging_.divisor : 1,
      .headroom = averaging_.headroom,
      .takes_up = !averaging_.in_levels,
      .limit = residual_limit(call_.request.compression, averaging_.ranks)};
  kernels::run_codec(codec, segments(step.chunk, tile * cells_per_tile_, codec.cells), stream);
}

}  // namespace bucketline::cuda
