#include "cuda/staging/stager.h"

#include <algorithm>
#include <new>
#include <utility>

#include "cuda/status.h"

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

// Where the tensors' values lie when these chunks of a piece are gathered at `memory`.
std::vector<Part> parts_of(const SpanList& tensors, const CellMap& cells, size_t unit,
                           const Piece::Stretches& side, const std::vector<bool>& chunks,
                           std::byte* memory) {
  std::vector<Part> parts;
  for (size_t chunk = 0; chunk < side.size(); ++chunk) {
    if (!chunks[chunk]) continue;
    const Stretch& stretch = side[chunk];
    cells.for_each_run(stretch.start / unit, stretch.bytes / unit, [&](const auto& part) {
      parts.push_back({&tensors.spans()[part.tensor], part.offset * unit, part.count * unit,
                       memory + stretch.place + part.position * unit});
    });
  }
  return parts;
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
  const Schedule schedule = schedule_for(request, form, topology_);
  const Access rank(schedule, request.collective);
  const Access host(
      in_stages ? schedule_for(request, form, topology_, Stage::kBetweenHosts) : schedule,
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
  const size_t unit = size_of(call.dtype);
  const bool needs_kernels = in_stages || shrinks(request.compression, call.dtype);
  const auto run_stage = [&](Stage stage, size_t i) {
    if (!in_stages) return;
    executor_.run_stage(pieces[i].call_in(on_device(i), call), form, stage, peers, check);
  };
  const auto residuals = [&](size_t i) {
    return parts_of(call.residual, output, unit, pieces[i].residual, rank.reads, on_device(i));
  };
  const auto send = [&](const Piece& piece, size_t i) {
    const auto parts = parts_of(call.input(), input, unit, piece.input, rank.reads, on_device(i));
    if (needs_kernels || !copy_directly(cudaMemcpyDeviceToHost, parts, i)) {
      size_t padding = piece.bytes;
      for (const Part& part : parts) padding -= part.bytes;
      if (padding != 0) {  // it shares its cell's scale with the values
        require_success(cudaMemsetAsync(on_device(i), 0, piece.bytes, stream_), "clear a slot");
      }
      move_parts(Direction::kFuse, parts, {}, stream_);
      move_parts(Direction::kFuse, residuals(i), {}, stream_);
      run_stage(Stage::kFirst, i);
      copy_slot(cudaMemcpyDeviceToHost, piece.input, host.reads, i);
      copy_slot(cudaMemcpyDeviceToHost, piece.residual, host.reads, i);
    }
    values_.write(stream_, &counters->arrivals, first + i + 1);
  };
  const auto receive = [&](const Piece& piece, size_t i) {
    const auto parts = parts_of(call.output, output, unit, piece.output, rank.writes, on_device(i));
    values_.wait(stream_, &counters->credits, first + i + 1);
    if (!needs_kernels && copy_directly(cudaMemcpyHostToDevice, parts, i)) return;
    copy_slot(cudaMemcpyHostToDevice, piece.output, host.writes, i);
    copy_slot(cudaMemcpyHostToDevice, piece.residual, host.reads, i);
    run_stage(Stage::kLast, i);
    move_parts(Direction::kUnfuse, parts, {}, stream_);
    move_parts(Direction::kUnfuse, residuals(i), {}, stream_);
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

// Large contiguous parts need no gathering, and so take nothing from the multiprocessors. Returns
// false for any others.
bool Stager::copy_directly(cudaMemcpyKind kind, const std::vector<Part>& parts,
                           size_t piece) const {
  const auto is_large = [](const Part& part) {
    return part.tensor->is_contiguous() && part.bytes > kLargestInlinedCopy;
  };
  if (!std::ranges::all_of(parts, is_large)) return false;
  for (const auto& [tensor, offset, bytes, fused] : parts) {
    std::byte* slot = on_host(piece) + (fused - on_device(piece));
    kind == cudaMemcpyDeviceToHost ? copy_async(slot, tensor->data + offset, bytes, stream_)
                                   : copy_async(tensor->data + offset, slot, bytes, stream_);
  }
  return true;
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
      const kernels::Copy small{pinned_.on_device() + (slot - memory_->data()), device, bytes};
      kernels::copy({&small, 1}, {}, stream_);
    }
  }
}

}  // namespace bucketline::cuda
