#include "cuda/execution/exact_payload.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace bucketline::cuda {
namespace {

// A kernel takes only so many different scales, and the sums of many unequal hosts have more. The
// first operands are then summed beforehand, over the last of them that was received.
void reduce_with_any_scales(kernels::Reduction rest, cudaStream_t stream) {
  constexpr int kMost = kernels::kDistinctScales;
  std::vector<float> scales;
  while (rest.op == ReduceOp::kAvg && rest.operands.count > kMost &&
         std::adjacent_find(rest.scales.begin() + kMost - 1, rest.scales.end(),
                            std::not_equal_to()) != rest.scales.end()) {
    const bool takes_local = rest.operands.has_local() && rest.operands.local_at < kMost;
    kernels::Reduction first = rest;
    first.operands.count = kMost;
    if (!takes_local) first.operands.local_at = kernels::Operands::kNoLocal;
    first.scales = rest.scales.first(kMost);
    first.divisor = 1;
    rest.operands.received += (kMost - (takes_local ? 2 : 1)) * rest.operands.stride;
    first.result = const_cast<std::byte*>(rest.operands.received);
    kernels::reduce(first, stream);

    rest.operands.count -= kMost - 1;
    const bool has_local = rest.operands.has_local() && !takes_local;
    rest.operands.local_at =
        has_local ? rest.operands.local_at - (kMost - 1) : kernels::Operands::kNoLocal;
    scales = std::vector(rest.scales.begin() + kMost - 1, rest.scales.end());
    scales.front() = 1;
    rest.scales = scales;
  }
  kernels::reduce(rest, stream);
}

}  // namespace

void launch_exact(const Payload& payload, const Action& action, size_t tile, const Slots& slots,
                  DType dtype, ReduceOp op, cudaStream_t stream) {
  const int chunk = action.step.chunk;
  const kernels::Operands operands = slots.operands(action, tile);
  const std::byte* local =
      operands.has_local() ? payload.address(action.local, chunk, tile) : nullptr;
  std::byte* result = payload.address(action.result, chunk, tile);
  const size_t bytes = payload.bytes(action.step, tile);
  if (operands.count == 1 && action.inbox.in_arena) {
    return copy_async(result, operands.received, bytes, stream);
  }
  if (operands.count == 1) {
    const kernels::Copy one{local != nullptr ? local : operands.received, result, bytes};
    kernels::copy({&one, 1}, {}, stream);
    return;
  }
  reduce_with_any_scales({dtype, op, operands, local, result, bytes, action.scales, action.divisor},
                         stream);
}

size_t ExactPayload::bytes(const Step& step, size_t tile) const {
  return window_.length(step.chunk, tile * slots_.bytes_each, slots_.bytes_each);
}

std::byte* ExactPayload::address(const Region& region, int chunk, size_t tile) const {
  if (region.buffer == Buffer::kPartial) return slots_.address(region, tile);
  return (region.buffer == Buffer::kInput ? fused_.input(chunk) : fused_.output(chunk)) +
         tile * slots_.bytes_each;
}

bool ExactPayload::is_settled(const Action& action, size_t tile) const {
  const int chunk = action.step.chunk;
  return action.sources.empty() &&
         address(action.local, chunk, tile) == address(action.result, chunk, tile);
}

void ExactPayload::launch(const Action& action, size_t tile, cudaStream_t stream) {
  launch_exact(*this, action, tile, slots_, call_.dtype, call_.request.op, stream);
}

}  // namespace bucketline::cuda
