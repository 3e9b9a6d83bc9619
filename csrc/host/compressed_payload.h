#pragma once

#include <array>

#include "call/call.h"
#include "call/cell_map.h"
#include "host/payload.h"
#include "schedule/averaging.h"

namespace bucketline {

// Data that travels encoded, on the schedule of compressing_form(). Its unit is the cell.
// A value is rounded when it goes to its share's owner, and the sum once more. The owner adopts the
// decoded sum, so that all ranks end with the same bits.
//
// Stages within a host send whole cells in the tensors' own type. The first takes up every rank's
// residual, since any of them may hold one from a call that was cut differently.
class CompressedPayload final : public Payload {
 public:
  void start(const Call& call, const Program& program, size_t block_bytes, Averaging averaging);

  std::byte* landing_place(const Block& /*block*/) const override { return nullptr; }
  const std::byte* produce(const Block& block, std::span<const std::byte*> inputs,
                           std::byte* slot) override;

 private:
  // Few enough cells that all the passes over them stay in the first-level cache.
  static constexpr size_t kBatchCells = 8;
  using Values = std::array<float, kBatchCells * kCellElements>;

  struct Batch {
    size_t first_cell;
    size_t cells;
  };

  template <typename Visit>
  void for_each_run(const SpanList& list, Batch batch, Visit visit) const;
  void read(const SpanList& list, Batch batch, Values& values);
  void write(const SpanList& list, Batch batch, const Values& values);
  void read_operand(const std::byte* message, Batch batch, Values& values);
  void take_up_residual(Batch batch, Values& values);
  void sum_within_host(const Action& action, std::span<const std::byte*> inputs, Batch batch,
                       std::byte* sent);
  void exchange(const Action& action, std::span<const std::byte*> inputs, Batch batch,
                std::byte* encoded);
  void hand_out(const std::byte* message, Batch batch, std::byte* sent);

  const Call* call_ = nullptr;
  Averaging averaging_;
  CellMap cells_;
  alignas(64) Values sum_{};
  alignas(64) Values operand_{};
  alignas(64) Values carried_{};  // the batch's residual
  alignas(64) std::array<std::byte, kBatchCells * kCellElements * sizeof(double)> bounce_{};
};

}  // namespace bucketline
