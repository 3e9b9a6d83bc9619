#include "cuda/fusion.h"

#include "schedule/shares.h"

namespace bucketline::cuda {
namespace {

using kernels::Direction;

// The pages that CUDA maps.
constexpr size_t kGranule = size_t{2} << 20U;
constexpr size_t kSideAlignment = 256;

bool gives_input(const Request& request, int rank) {
  return request.collective != Collective::kBroadcast || rank == request.root;
}

bool takes_output(const Request& request, int rank) {
  if (request.collective == Collective::kBroadcast) return rank != request.root;
  return request.collective != Collective::kReduce || rank == request.root;
}

}  // namespace

std::byte* FusionBuffer::reserve(size_t bytes) {
  if (bytes > bytes_) {
    bytes_ = 0;
    replace_in_order(memory_, round_up(bytes, kGranule), stream_);
    bytes_ = round_up(bytes, kGranule);
  }
  return memory_.get();
}

void FusionBuffer::move(Direction direction, std::span<const Span> tensors, std::byte* packed,
                        const kernels::Scaling& scaling) {
  pieces_.clear();
  for (const Span& tensor : tensors) {
    if (!tensor.is_contiguous()) {
      kernels::copy_strided(direction, tensor, packed, scaling, stream_);
    } else if (direction == Direction::kPack) {
      pieces_.push_back({tensor.data, packed, tensor.bytes});
    } else {
      pieces_.push_back({packed, tensor.data, tensor.bytes});
    }
    packed += tensor.bytes;
  }
  kernels::copy(pieces_, scaling, stream_);
}

FusedCall::FusedCall(const Call& call, int rank, FusionBuffer& fusion, double factor)
    : call_(call), fusion_(fusion) {
  const auto borrow = [&](const SpanList& tensors) {
    return factor == 1 ? tensors.address_of(0, tensors.bytes()) : nullptr;
  };
  input_ = borrow(call.input());
  output_ = borrow(call.output);
  const bool packs_input = input_ == nullptr;
  const bool packs_output = output_ == nullptr;
  const size_t output_offset = packs_input && is_sharded(call.request.collective)
                                   ? round_up(call.shards.bytes(), kSideAlignment)
                                   : 0;
  std::byte* buffer = fusion.reserve(output_offset + (packs_output ? call.output.bytes() : 0));
  if (packs_input) input_ = buffer;
  if (packs_output) output_ = buffer + output_offset;
  unpacks_ = packs_output && takes_output(call.request, rank);
  if (packs_input && gives_input(call.request, rank)) {
    fusion.move(Direction::kPack, call.input().spans(), input_, {call.dtype, factor, 1});
  }
}

void FusedCall::unpack(double divisor) {
  if (!unpacks_) return;
  fusion_.move(Direction::kUnpack, call_.output.spans(), output_, {call_.dtype, 1, divisor});
}

}  // namespace bucketline::cuda
