#include "cuda/compressed_payload.h"

#include <algorithm>

#include "base/codec_format.h"

namespace bucketline::cuda {
namespace {

constexpr size_t kPackedAlignment = 16;

// How many elements of the vector a tensor takes up.
size_t padded_count(const Call& call, const Span& tensor) {
  const size_t count = tensor.bytes / size_of(call.dtype);
  return call.request.compression == Compression::kInt8 ? round_up(count, kCellElements) : count;
}

size_t packed_bytes(const Span& tensor) {
  return tensor.is_contiguous() ? 0 : round_up(tensor.bytes, kPackedAlignment);
}

}  // namespace

Shares CompressedPayload::shares_of(const Call& call, int world_size) {
  size_t count = 0;
  for (const Span& tensor : call.output.spans()) count += padded_count(call, tensor);
  const size_t cells = divide_up(count, kCellElements);
  return {cells, divide_up(cells, world_size)};
}

CompressedPayload::CompressedPayload(const Call& call, int world_size, const Shares& shares,
                                     const Slots& slots, FusionBuffer& fusion)
    : call_(call),
      world_size_(world_size),
      shares_(shares),
      slots_(slots),
      cells_per_tile_(slots.bytes_each / cell_bytes(call.request.compression)),
      fusion_(fusion) {
  size_t bytes_to_pack = 0;
  for (const Span& tensor : call.output.spans()) bytes_to_pack += packed_bytes(tensor);
  std::byte* packed = fusion.reserve(bytes_to_pack);
  const std::vector<Span>& residuals = call.residual.spans();
  size_t first = 0;
  for (const Span& tensor : call.output.spans()) {
    tensors_.push_back({tensor.is_contiguous() ? tensor.data : packed,
                        residuals.empty() ? nullptr : residuals[tensors_.size()].data, first,
                        tensor.bytes / size_of(call.dtype)});
    packed += packed_bytes(tensor);
    first += padded_count(call, tensor);
  }
  move_strided(kernels::Direction::kPack);
}

void CompressedPayload::move_strided(kernels::Direction direction) {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Span& tensor = call_.output.spans()[i];
    if (!tensor.is_contiguous()) {
      fusion_.move(direction, {&tensor, 1}, tensors_[i].tensor, {call_.dtype});
    }
  }
}

size_t CompressedPayload::cells(int chunk, size_t tile) const {
  return shares_.length(chunk, tile * cells_per_tile_, cells_per_tile_);
}

size_t CompressedPayload::bytes(int chunk, size_t tile) const {
  return cells(chunk, tile) * cell_bytes(call_.request.compression);
}

std::byte* CompressedPayload::address(const Place& place, int /*chunk*/, size_t tile) const {
  return slots_.address(place, tile);
}

void CompressedPayload::cut_segments(size_t first, size_t count) {
  segments_.clear();
  const auto is_before = [&](const kernels::Segment& in) { return in.first + in.count <= first; };
  auto tensor = std::ranges::partition_point(tensors_, is_before);
  for (; tensor != tensors_.end() && tensor->first < first + count; ++tensor) {
    const size_t begin = std::max(tensor->first, first);
    const size_t end = std::min(tensor->first + tensor->count, first + count);
    const size_t skipped = (begin - tensor->first) * size_of(call_.dtype);
    segments_.push_back({tensor->tensor + skipped,
                         tensor->residual == nullptr ? nullptr : tensor->residual + skipped,
                         begin - first, end - begin});
  }
}

void CompressedPayload::launch(const Action& action, size_t tile, cudaStream_t stream) {
  const Step& step = action.step;
  const bool averages = call_.request.op == ReduceOp::kAvg && step.operands.size() > 1;
  const kernels::CodecStep codec{
      .compression = call_.request.compression,
      .dtype = call_.dtype,
      .operands = slots_.operands(action, tile),
      .cells = cells(step.chunk, tile),
      .encoded = action.result.is_used() ? slots_.address(action.result, tile) : nullptr,
      .stores = step.store == Buffer::kOutput,
      .divisor = static_cast<float>(averages ? world_size_ : 1)};
  cut_segments(shares_.start(step.chunk, tile * cells_per_tile_) * kCellElements,
               codec.cells * kCellElements);
  kernels::run_codec(codec, segments_, stream);
}

}  // namespace bucketline::cuda
