#include "cuda/execution/fusion.h"

namespace bucketline::cuda {
namespace {

using kernels::Direction;

// As aligned as cudaMalloc's own memory.
constexpr size_t kAlignment = 256;

bool gives_input(const Request& request, int rank) {
  return request.collective != Collective::kBroadcast || rank == request.root;
}

bool takes_output(const Request& request, int rank) {
  if (request.collective == Collective::kBroadcast) return rank != request.root;
  return request.collective != Collective::kReduce || rank == request.root;
}

}  // namespace

std::vector<Window> cut_into_windows(const Shares& shares, int chunks, size_t widest,
                                     size_t alignment) {
  const size_t count = divide_up(shares.each, widest / alignment * alignment);
  const size_t width = round_up(divide_up(shares.each, count), alignment);
  std::vector<Window> windows;
  for (size_t offset = 0; offset < shares.each; offset += width) {
    windows.push_back({shares, chunks, offset, std::min(width, shares.each - offset)});
  }
  return windows;
}

void move_parts(Direction direction, std::span<const Part> parts, const kernels::Scaling& scaling,
                cudaStream_t stream) {
  const bool fuses = direction == Direction::kFuse;
  std::vector<kernels::Copy> copies;
  for (const auto& [tensor, offset, bytes, fused] : parts) {
    // A strided tensor is scaled in the fusion buffer.
    std::byte* own = tensor->is_contiguous() ? tensor->data + offset : fused;
    if (own == fused && !scaling.changes_values()) continue;
    copies.push_back({fuses ? own : fused, fuses ? fused : own, bytes});
  }
  if (!fuses) kernels::copy(copies, scaling, stream);
  for (const auto& [tensor, offset, bytes, fused] : parts) {
    if (tensor->is_contiguous()) continue;
    kernels::copy_strided(direction, *tensor, offset, bytes, fused, stream);
  }
  if (fuses) kernels::copy(copies, scaling, stream);
}

std::vector<Window> FusedCall::windows(const Call& call, int chunks, const FusionBuffer& fusion) {
  const Collective collective = call.request.collective;
  const int stretches = is_sharded(collective) ? chunks + 1 : chunks;
  return cut_into_windows(cut_into_shares(collective, call.bytes(), chunks), chunks,
                          fusion.bytes / stretches, kAlignment);
}

FusedCall::FusedCall(const Call& call, int rank, const Window& window, const FusionBuffer& fusion,
                     Options options)
    : call_(call),
      rank_(rank),
      window_(window),
      stream_(fusion.stream),
      back_to_back_(options.back_to_back) {
  const Collective collective = call.request.collective;
  // Only an all-reduce overwrites its input on every rank, and so may scale it in place.
  const bool may_borrow = options.factor == 1 || collective == Collective::kAllReduce;
  output_ = input_ = place(call.input(), may_borrow, fusion.memory);
  if (is_sharded(collective)) {
    std::byte* behind_input = fusion.memory + round_up(input_.chunks * window.width, kAlignment);
    output_ = place(call.output, true, behind_input);
  }
  if (gives_input(call.request, rank)) move(Direction::kFuse, input_, {call.dtype, options.factor});
}

void FusedCall::unfuse(double divisor) const {
  if (!takes_output(call_.request, rank_)) return;
  move(Direction::kUnfuse, output_, {call_.dtype, 1, divisor});
}

FusedCall::Side FusedCall::place(const SpanList& tensors, bool may_borrow, std::byte* room) const {
  const int chunks = tensors.bytes() == window_.shares.total ? window_.chunks : 1;
  const size_t end = std::min(tensors.bytes(), window_.start(chunks - 1) + window_.width);
  std::byte* own = tensors.address_of(window_.offset, end - window_.offset);
  const bool has_gaps = chunks > 1 && window_.width * chunks != window_.shares.total;
  if (own == nullptr || !may_borrow || (back_to_back_ && has_gaps)) {
    return {&tensors, chunks, room, window_.width, true};
  }
  return {&tensors, chunks, own, window_.shares.each, false};
}

void FusedCall::move(Direction direction, const Side& side, const kernels::Scaling& scaling) const {
  if (!side.is_fused && !scaling.changes_values()) return;
  std::vector<Part> parts;
  // Between the halves of an all-reduce only a rank's own share holds anything, which with NCCL's
  // halves is the one of its number.
  const Half between = direction == Direction::kFuse ? Half::kAllGather : Half::kReduceScatter;
  for (int chunk = 0; chunk < side.chunks; ++chunk) {
    if (back_to_back_ && call_.request.half == between && chunk != rank_) continue;
    for (size_t done = 0; done < window_.length(chunk); done += parts.back().bytes) {
      const auto [tensor, offset] = side.tensors->find(window_.start(chunk) + done);
      const size_t bytes = std::min(tensor->bytes - offset, window_.length(chunk) - done);
      parts.push_back({tensor, offset, bytes, side.address(chunk) + done});
    }
  }
  move_parts(direction, parts, scaling, stream_);
}

}  // namespace bucketline::cuda
