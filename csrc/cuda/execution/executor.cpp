#include "cuda/execution/executor.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "base/error.h"
#include "call/codec_format.h"
#include "cuda/execution/compressed_payload.h"
#include "cuda/execution/exact_payload.h"

namespace bucketline::cuda {
namespace {

// Keeps slots as aligned as cudaMalloc's own memory.
constexpr size_t kSlotAlignment = 512;
// In each window, a link of a chain idles while one tile is copied on or out of its slot.
constexpr size_t kTilesOfAChain = 16;

nccl::Type nccl_type(DType scalar) {
  using enum nccl::Type;
  switch (scalar) {
    case DType::kFloat16:
      return kFloat16;
    case DType::kBFloat16:
      return kBFloat16;
    case DType::kFloat32:
      return kFloat32;
    case DType::kFloat64:
      return kFloat64;
    case DType::kInt8:
      return kInt8;
    case DType::kInt32:
      return kInt32;
    case DType::kInt64:
      return kInt64;
    default:
      return kUInt8;
  }
}

// An average is a sum of scaled terms.
nccl::Op nccl_op(ReduceOp op) {
  using enum nccl::Op;
  constexpr std::array kOps = {kSum, kSum, kMin, kMax, kProd};
  return kOps[static_cast<size_t>(op)];
}

// Of tensors that follow each other without padding.
std::vector<kernels::Segment> segments_of(const Call& call) {
  const size_t unit = size_of(call.dtype);
  std::vector<kernels::Segment> segments;
  size_t offset = 0;
  for (const Span& tensor : call.output.spans()) {
    std::byte* residual = call.residual.address_of(offset, std::min(unit, call.residual.bytes()));
    segments.push_back({tensor.data, residual, offset / unit, tensor.bytes / unit});
    offset += tensor.bytes;
  }
  return segments;
}

}  // namespace

Executor::Executor(const Settings& settings, Connection& connection, cudaStream_t stream,
                   cudaStream_t kernel_stream)
    : settings_(settings),
      shape_(Shape::of(settings.topology)),
      connection_(connection),
      stream_(stream),
      memory_(allocate(settings.lane_bytes())),
      pipeline_(connection, stream, kernel_stream) {}

void Executor::enqueue(const Call& call, bool in_place, peer::Transport* peers,
                       const WaitCheck& check) {
  pipeline_.use_peers(peers);
  const bool is_alone = settings_.topology.size() == 1;
  if (call.bytes() == 0 || (is_alone && !is_sharded(call.request.collective))) return;
  const auto choice = [&] { return choose(call.request, call.bytes(), shape_, settings_.link); };
  if (shrinks(call.request.compression, call.dtype)) {
    run_compressed(call, choice(), check);
  } else if (!is_alone && leaves_to_nccl(call)) {
    in_place ? run_in_place(call, check) : run_native(call, check);
  } else {
    run_exact(call, choice(), check);
  }
}

void Executor::run_stage(Call call, const Form& form, Stage stage, peer::Transport* peers,
                         const WaitCheck& check) {
  pipeline_.use_peers(peers);
  // Only the stage between the hosts encodes. The first one sums inputs that are already divided.
  if (shrinks(call.request.compression, call.dtype)) {
    if (stage == Stage::kFirst && call.request.half != Half::kAllGather) {
      take_up_residuals(call, Averaging::of(call.request.op, form, shape_), segments_of(call),
                        stream_);
    }
    call.output = SpanList(call.output.spans().front().data, call.bytes());
    call.request.op = ReduceOp::kSum;
  }
  run_exact(call, {&form, settings_.link.largest_block}, check, stage);
}

bool Executor::leaves_to_nccl(const Call& call) const {
  const Request& request = call.request;
  if (request.algorithm == Algorithm::kNccl) return true;
  // NCCL's min and max pass over a NaN, where the host's and torch.minimum return it.
  const bool may_lose_nan = reduces(request.collective) && is_real_float(call.dtype) &&
                            (request.op == ReduceOp::kMin || request.op == ReduceOp::kMax);
  return request.algorithm == Algorithm::kAuto && !may_lose_nan && request.half == Half::kBoth &&
         pipeline_.peers() == nullptr;
}

// Like stock DDP, an average divides first, which takes one pass over the tensors.
void Executor::run_in_place(const Call& call, const WaitCheck& check) {
  const DType scalar = scalar_of(call.dtype);
  std::vector<kernels::Copy> copies;
  std::vector<NativeCall> group;
  for (const Span& tensor : call.output.spans()) {
    copies.push_back({tensor.data, tensor.data, tensor.bytes});
    group.push_back({Collective::kAllReduce, tensor.data, tensor.data,
                     tensor.bytes / size_of(scalar), nccl_type(scalar), nccl_op(call.request.op),
                     0});
  }
  if (call.request.op == ReduceOp::kAvg) {
    kernels::copy(copies, {call.dtype, 1, static_cast<double>(settings_.topology.size())}, stream_);
  }
  connection_.enqueue(group, stream_, check);
}

void Executor::run_native(const Call& call, const WaitCheck& check) {
  const Request& request = call.request;
  const int ranks = settings_.topology.size();
  const DType scalar = reduces(request.collective) ? scalar_of(call.dtype) : DType::kUInt8;
  // NCCL's own average keeps it from adding inside an NVLink switch, and multiplies by a rounded
  // 1/P. So we scale by a power of two, which is exact, and divide the sum by the rest.
  const bool averages = reduces(request.collective) && request.op == ReduceOp::kAvg;
  const double factor = averages ? 1.0 / std::bit_ceil(static_cast<unsigned>(ranks)) : 1;

  const FusionBuffer fusion = fusion_buffer(0);
  const int rank = settings_.topology.rank;
  const bool scatters = request.half == Half::kReduceScatter;
  const bool gathers = request.half == Half::kAllGather;
  Collective collective = request.collective;
  if (scatters) collective = Collective::kReduceScatter;
  if (gathers) collective = Collective::kAllGather;
  for (const Window& window :
       FusedCall::windows(call, is_sharded(collective) ? ranks : 1, fusion)) {
    const FusedCall fused(call, rank, window, fusion, {.back_to_back = true, .factor = factor});
    const NativeCall native{.collective = collective,
                            .input = fused.input(gathers ? rank : 0),
                            .output = fused.output(scatters ? rank : 0),
                            .count = window.width / size_of(scalar),
                            .type = nccl_type(scalar),
                            .op = nccl_op(request.op),
                            .root = request.root};
    connection_.enqueue({&native, 1}, stream_, check);
    fused.unfuse(averages ? ranks * factor : 1);
  }
}

void Executor::run_exact(const Call& call, const Choice& choice, const WaitCheck& check,
                         std::optional<Stage> stage) {
  const Program& program = program_for(*choice.form, call.request, false, stage);
  const FusionBuffer fusion = fusion_buffer(settings_.scratch_bytes);
  for (const Window& window : FusedCall::windows(call, program.chunks, fusion)) {
    const Slots slots = cut_slots(program, window.width, choice.block_bytes);
    const FusedCall fused(call, settings_.topology.rank, window, fusion, {});
    ExactPayload payload(call, fused, window, slots);
    pipeline_.run(program, payload, slots, check);
    fused.unfuse();
  }
}

void Executor::run_compressed(const Call& call, const Choice& choice, const WaitCheck& check) {
  const Form& form = *choice.form;
  const Program& program = program_for(form, call.request, true);
  const Averaging averaging = Averaging::of(call.request.op, form, shape_);
  const size_t cell = CompressedPayload::cell_room(call, averaging);
  const FusionBuffer fusion = fusion_buffer(settings_.scratch_bytes);
  for (const Window& window : CompressedPayload::windows(call, program.chunks, fusion)) {
    const Slots slots = cut_slots(program, window.width * cell, choice.block_bytes, cell);
    CompressedPayload payload(call, window, slots, fusion, averaging);
    pipeline_.run(program, payload, slots, check);
    payload.unfuse();
  }
}

// All of the lane's memory that the call does not need as scratch.
FusionBuffer Executor::fusion_buffer(size_t scratch_bytes) const {
  return {memory_.get() + scratch_bytes, settings_.lane_bytes() - scratch_bytes, stream_};
}

const Program& Executor::program_for(const Form& form, const Request& request, bool encoded,
                                     std::optional<Stage> stage) {
  const std::tuple key(&form, request.collective, request.root, request.half, encoded, stage);
  auto found = programs_.find(key);
  if (found == programs_.end()) {
    Program program = lower(form, request, settings_.topology,
                            {.encoded = encoded, .by_peers = pipeline_.peers() != nullptr}, stage);
    found = programs_.emplace(key, std::move(program)).first;
  }
  return found->second;
}

Slots Executor::cut_slots(const Program& program, size_t share_bytes, size_t block_bytes,
                          size_t unit_bytes) const {
  const size_t least = round_up(unit_bytes, kSlotAlignment);
  size_t room = settings_.scratch_bytes / std::max<size_t>(program.slots, 1);
  if (program.arena_slots > 0) room = std::min(room, settings_.arena_bytes / program.arena_slots);
  if (room < least) {
    throw Error(text("the algorithm needs more than ", settings_.scratch_bytes,
                     " bytes of scratch on ", settings_.topology.size(), " ranks; use 'nccl'"));
  }
  // Kernels and messages overlap only between tiles, so a share that is worth it gets two or more.
  peer::Transport* peers = pipeline_.peers();
  const size_t tiles = peers != nullptr && program.chunks == 1 ? kTilesOfAChain : kTicksPerRound;
  const size_t overlapping = std::max(divide_up(share_bytes, tiles), settings_.link.smallest_block);
  const size_t wanted = round_up(std::min(block_bytes, overlapping), least);
  return {.scratch = memory_.get(),
          .arena = peers != nullptr ? peers->arena().slots(settings_.topology.rank) : nullptr,
          .bytes_each = std::min(wanted, room / least * least)};
}

}  // namespace bucketline::cuda
