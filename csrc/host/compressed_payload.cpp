#include "host/compressed_payload.h"

#include <algorithm>
#include <bit>

#include "kernels/kernels.h"

namespace bucketline {

void CompressedPayload::start(const Call& call, const Program& program, size_t block_bytes,
                              Averaging averaging) {
  call_ = &call;
  averaging_ = averaging;
  cells_ = CellMap(call);
  const size_t wire_bytes = cell_bytes(call.request.compression);
  const size_t exact_bytes = kCellElements * size_of(call.dtype);
  cut_ = {cells_.shares(program.chunks),
          block_bytes / (averaging.in_levels ? exact_bytes : wire_bytes), wire_bytes, exact_bytes};
}

// Calls visit(span, offset in it, index in the batch's values, count) for the batch's elements.
template <typename Visit>
void CompressedPayload::for_each_run(const SpanList& list, Batch batch, Visit visit) const {
  cells_.for_each_run_of_cells(batch.first_cell, batch.cells, [&](const CellMap::Run& run) {
    visit(list.spans()[run.tensor], run.offset * size_of(call_->dtype), run.position, run.count);
  });
}

void CompressedPayload::read(const SpanList& list, Batch batch, Values& values) {
  size_t filled = 0;
  const auto pad_to = [&](size_t index) {
    std::fill(values.data() + filled, values.data() + index, 0);
  };
  for_each_run(list, batch, [&](const Span& span, size_t offset, size_t index, size_t count) {
    pad_to(index);
    if (!span.is_contiguous()) span.gather(offset, count * size_of(call_->dtype), bounce_.data());
    const std::byte* from = span.is_contiguous() ? span.data + offset : bounce_.data();
    kernels().widen(call_->dtype, from, count, values.data() + index);
    filled = index + count;
  });
  pad_to(batch.cells * kCellElements);
}

void CompressedPayload::write(const SpanList& list, Batch batch, const Values& values) {
  for_each_run(list, batch, [&](const Span& span, size_t offset, size_t index, size_t count) {
    std::byte* to = span.is_contiguous() ? span.data + offset : bounce_.data();
    kernels().narrow(call_->dtype, values.data() + index, count, to);
    if (!span.is_contiguous()) span.scatter(offset, count * size_of(call_->dtype), bounce_.data());
  });
}

// A peer's message, or without one this rank's own values.
void CompressedPayload::read_operand(const std::byte* message, Batch batch, Values& values) {
  if (message != nullptr) {
    kernels().decode(call_->request.compression, message, batch.cells, values.data());
    return;
  }
  read(call_->output, batch, values);
  if (call_->residual.bytes() == 0) return;
  read(call_->residual, batch, carried_);
  if (!averaging_.in_levels) take_up_residual(batch, values);
}

void CompressedPayload::take_up_residual(Batch batch, Values& values) {
  const ResidualLimit limit = residual_limit(call_->request.compression, averaging_.ranks);
  for_each_run(call_->output, batch, [&](const Span&, size_t, size_t index, size_t count) {
    for (const size_t end = index + count; index < end;) {
      const size_t next = std::min(end, round_up(index + 1, kCellElements));
      kernels().take_up(limit, next - index, &carried_[index], &values[index]);
      index = next;
    }
  });
}

void CompressedPayload::sum_within_host(const Action& action, std::span<const std::byte*> inputs,
                                        Batch batch, std::byte* sent) {
  const Kernels& kernel = kernels();
  const size_t count = batch.cells * kCellElements;
  read_operand(nullptr, batch, sum_);
  if (call_->residual.bytes() != 0) {
    // Most of it is zero already, and need not be written.
    uint32_t bits = 0;
    for (size_t i = 0; i < count; ++i) bits |= std::bit_cast<uint32_t>(carried_[i]);
    take_up_residual(batch, sum_);
    if (bits != 0) write(call_->residual, batch, carried_);
  }
  if (averaging_.headroom != 1) kernel.divide(averaging_.headroom, batch.cells, sum_.data());
  if (sent != nullptr) return kernel.narrow(call_->dtype, sum_.data(), count, sent);

  if (inputs.size() > 1) {
    kernel.narrow(call_->dtype, sum_.data(), count, bounce_.data());
    inputs[action.local_operand] = bounce_.data();
    kernel.reducer(call_->dtype, ReduceOp::kSum)({.inputs = inputs.data(),
                                                  .input_count = inputs.size(),
                                                  .output = bounce_.data(),
                                                  .bytes = batch.cells * cut_.exact_bytes});
    inputs[action.local_operand] = nullptr;
    kernel.widen(call_->dtype, bounce_.data(), count, sum_.data());
  }
  write(call_->output, batch, sum_);
}

// The values were decoded, so float32 holds them exactly.
void CompressedPayload::hand_out(const std::byte* message, Batch batch, std::byte* sent) {
  const size_t count = batch.cells * kCellElements;
  if (message == nullptr) {
    read(call_->output, batch, sum_);
    kernels().narrow(call_->dtype, sum_.data(), count, sent);
  } else {
    kernels().widen(call_->dtype, message, count, sum_.data());
    write(call_->output, batch, sum_);
  }
}

void CompressedPayload::exchange(const Action& action, std::span<const std::byte*> inputs,
                                 Batch batch, std::byte* encoded) {
  const Kernels& kernel = kernels();
  read_operand(inputs.front(), batch, sum_);
  if (action.read == Buffer::kNone) return write(call_->output, batch, sum_);

  for (const std::byte* message : inputs.subspan(1)) {
    read_operand(message, batch, operand_);
    kernel.add(operand_.data(), batch.cells, sum_.data());
  }
  const float divisor = inputs.size() > 1 ? averaging_.divisor : 1;
  if (divisor != 1) kernel.divide(divisor, batch.cells, sum_.data());
  // The first half of an all-reduce rounds its result, but does not send it.
  if (encoded == nullptr) encoded = bounce_.data();
  kernel.encode(call_->request.compression, sum_.data(), batch.cells, encoded);

  const bool keeps_error = call_->residual.bytes() != 0;
  if (action.store == Buffer::kNone && !keeps_error) return;
  kernel.decode(call_->request.compression, encoded, batch.cells, operand_.data());
  if (action.store != Buffer::kNone) write(call_->output, batch, operand_);
  if (keeps_error) {
    // The error of an average joins the next sum, which will be divided again.
    kernel.keep_error(sum_.data(), operand_.data(), divisor * averaging_.headroom, batch.cells,
                      carried_.data());
    write(call_->residual, batch, carried_);
  }
}

const std::byte* CompressedPayload::produce(const Block& block, std::span<const std::byte*> inputs,
                                            std::byte* slot) {
  const Action& action = block.action;
  const size_t unit = cut_.unit_bytes(action.stage);
  for (size_t at = 0; at < block.length; at += kBatchCells) {
    const Batch batch{block.offset + at, std::min(kBatchCells, block.length - at)};
    std::byte* sent = slot == nullptr ? nullptr : slot + at * unit;
    if (action.stage == Stage::kFirst) sum_within_host(action, inputs, batch, sent);
    if (action.stage == Stage::kBetweenHosts) exchange(action, inputs, batch, sent);
    if (action.stage == Stage::kLast) hand_out(inputs.front(), batch, sent);
    for (const std::byte*& message : inputs) {
      if (message != nullptr) message += batch.cells * unit;
    }
  }
  return slot;
}

}  // namespace bucketline
