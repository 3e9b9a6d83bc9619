#include "cuda/staging/stager.h"

#include <algorithm>
#include <new>
#include <utility>

#include "cuda/status.h"
#include "schedule/halves.h"

namespace bucketline::cuda {
namespace {

using kernels::Direction;

// A driver may read the source of a copy this small as it is enqueued, when the host has yet to
// write it. A kernel reads it when it runs.
constexpr size_t kLargestInlinedCopy = size_t{64} << 10U;

size_t pinned_bytes(size_t slot_bytes) {
  return round_up(Settings::kStagingSlots * slot_bytes + sizeof(peer::Counters), kPageBytes);
}

peer::Counters* counters_in(std::byte* memory, size_t slot_bytes) {
  return reinterpret_cast<peer::Counters*>(memory + Settings::kStagingSlots * slot_bytes);
}

}  // namespace

Stager::Access::Access(const Schedule& schedule, Collective collective)
    : reads(schedule.chunks), writes(schedule.chunks) {
  for (const Step& step : schedule.steps) {
    for (const Operand& operand : step.operands) {
      const bool is_input = operand.buffer == Buffer::kInput ||
                            (operand.buffer == Buffer::kOutput && !is_sharded(collective));
      if (is_input) reads[step.chunk] = true;
    }
    if (step.store == Buffer::kOutput) writes[step.chunk] = true;
  }
}

Stager::Stager(const Settings& settings, int lane, Proxy& proxy, Executor& executor,
               cudaStream_t stream)
    : topology_(settings.topology),
      shape_(Shape::of(topology_)),
      slot_bytes_(settings.staging_slot_bytes),
      lane_(lane),
      proxy_(proxy),
      executor_(executor),
      stream_(stream),
      memory_(std::make_shared<Mapping>(pinned_bytes(slot_bytes_))),
      pinned_(memory_->data(), pinned_bytes(slot_bytes_)) {
  new (counters_in(memory_->data(), slot_bytes_)) peer::Counters;
}

void Stager::enqueue(const Operation& operation, peer::Transport* peers, const WaitCheck& check) {
  const auto on_proxy = std::make_shared<Operation>();
  on_proxy->signature = operation.signature;
  Call& call = on_proxy->call = operation.call;
  Request& request = call.request;
  request.lane = lane_;
  request.is_awaited_soon = false;
  const bool may_have_stages = shape_.has_levels() && has_kernels(call);
  if (may_have_stages && request.algorithm == Algorithm::kAuto) {
    request.algorithm = Algorithm::kHierarchical;
  }
  const Form& form = *choose(request, call.bytes(), shape_, proxy_.link()).form;
  const bool in_stages = may_have_stages && form.levels != nullptr && call.bytes() != 0;
  const Schedule schedule =
      half_of(make_schedule(form, request.collective, request.root, topology_), request.half,
              topology_.size());
  const Access rank(schedule, request.collective);
  const Access host(in_stages ? stage_of(schedule, Stage::kBetweenHosts) : schedule,
                    request.collective);
  const std::vector<Piece> pieces =
      cut_into_pieces(call, schedule.chunks, topology_.rank, slot_bytes_);

  // The host goes first, since a full stream blocks this thread until its waits have ended.
  peer::Counters* counters = counters_in(memory_->data(), slot_bytes_);
  const uint32_t first = std::exchange(enqueued_, enqueued_ + pieces.size());
  on_proxy->pieces = std::make_unique<Pieces>(
      Pieces{{}, in_stages, memory_, &counters->arrivals, &counters->credits, first});
  for (size_t i = 0; i < pieces.size(); ++i) {
    on_proxy->pieces->calls.push_back(pieces[i].call_in(on_host(i), call));
  }
  proxy_.submit_pieces(on_proxy);

  counters = counters_in(pinned_.on_device(), slot_bytes_);
  const CellMap input(call.input(), call.dtype, request.compression);
  const CellMap output(call);
  const auto run_stage = [&](Stage stage, size_t i) {
    if (in_stages)
      executor_.run_stage(pieces[i].call_in(on_device(i), call), form, stage, peers, check);
  };
  const auto send = [&](const Piece& piece, size_t i) {
    if (shrinks(request.compression, call.dtype) ||
        piece.input.back().bytes < piece.input.back().room) {
      require_success(cudaMemsetAsync(on_device(i), 0, piece.bytes, stream_), "clear the padding");
    }
    move_tensors(Direction::kFuse, input, call.input(), call.dtype, piece.input, rank.reads, i);
    move_tensors(Direction::kFuse, output, call.residual, call.dtype, piece.residual, rank.reads,
                 i);
    run_stage(Stage::kFirst, i);
    copy_slot(cudaMemcpyDeviceToHost, piece.input, host.reads, i);
    copy_slot(cudaMemcpyDeviceToHost, piece.residual, host.reads, i);
    values_.write(stream_, &counters->arrivals, first + i + 1);
  };
  const auto receive = [&](const Piece& piece, size_t i) {
    values_.wait(stream_, &counters->credits, first + i + 1);
    copy_slot(cudaMemcpyHostToDevice, piece.output, host.writes, i);
    copy_slot(cudaMemcpyHostToDevice, piece.residual, host.reads, i);
    run_stage(Stage::kLast, i);
    move_tensors(Direction::kUnfuse, output, call.output, call.dtype, piece.output, rank.writes, i);
    move_tensors(Direction::kUnfuse, output, call.residual, call.dtype, piece.residual, rank.reads,
                 i);
  };
  constexpr size_t kLag = Settings::kStagingSlots - 1;
  for (size_t i = 0; i < pieces.size() + kLag; ++i) {
    if (i < pieces.size()) send(pieces[i], i);
    if (i >= kLag) receive(pieces[i - kLag], i - kLag);
  }
}

// A stage fuses nothing, so the end of the executor's fusion buffer is free.
std::byte* Stager::on_device(size_t piece) const {
  return executor_.memory().last((1 + piece % Settings::kStagingSlots) * slot_bytes_).data();
}

std::byte* Stager::on_host(size_t piece) const {
  return memory_->data() + piece % Settings::kStagingSlots * slot_bytes_;
}

void Stager::move_tensors(Direction direction, const CellMap& cells, const SpanList& tensors,
                          DType dtype, const Piece::Stretches& side,
                          const std::vector<bool>& chunks, size_t piece) const {
  const size_t unit = size_of(dtype);
  std::vector<Part> parts;
  for (size_t chunk = 0; chunk < side.size(); ++chunk) {
    const Stretch& stretch = side[chunk];
    if (!chunks[chunk] || stretch.bytes == 0) continue;
    cells.for_each_piece(stretch.start / unit, stretch.bytes / unit, [&](const auto& part) {
      parts.push_back({&tensors.spans()[part.tensor], part.offset * unit, part.count * unit,
                       on_device(piece) + stretch.place + part.position * unit});
    });
  }
  move_parts(direction, parts, {}, stream_);
}

void Stager::copy_slot(cudaMemcpyKind kind, const Piece::Stretches& side,
                       const std::vector<bool>& chunks, size_t piece) const {
  for (size_t chunk = 0; chunk < side.size(); ++chunk) {
    if (!chunks[chunk]) continue;
    const size_t place = side[chunk].place;
    while (chunk + 1 < side.size() && chunks[chunk + 1]) ++chunk;
    const size_t bytes = side[chunk].place + side[chunk].room - place;
    std::byte* device = on_device(piece) + place;
    std::byte* slot = on_host(piece) + place;
    if (bytes == 0) continue;
    if (kind == cudaMemcpyDeviceToHost) {
      copy_async(slot, device, bytes, stream_);
    } else if (bytes > kLargestInlinedCopy) {
      copy_async(device, slot, bytes, stream_);
    } else {
      const kernels::Piece small{pinned_.on_device() + (slot - memory_->data()), device, bytes};
      kernels::copy({&small, 1}, {}, stream_);
    }
  }
}

}  // namespace bucketline::cuda
