#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "call/shares.h"
#include "host/program.h"

namespace bucketline {

// Blocks that a step handles in one tile. More would break Ordering's promise.
inline constexpr size_t kChunkBlocks = Channel::kSlots / Ordering::kChunksPerChannel;

// One action's work on one block.
struct Block {
  const Action& action;
  size_t index;   // among the blocks of its share
  size_t offset;  // units from the start of the vector
  size_t length;
};

// How a call's vector is cut, in the payload's own units.
struct Cut {
  Shares shares;
  size_t block = 0;
  size_t wire_bytes = 1;   // of one unit
  size_t exact_bytes = 1;  // of one unit that is not encoded
  // In a personalized collective: where each share starts, and the last one ends. `shares` then
  // holds the longest.
  std::span<const size_t> input_bounds{};
  std::span<const size_t> output_bounds{};

  size_t unit_bytes(Stage stage) const {
    return stage == Stage::kBetweenHosts ? wire_bytes : exact_bytes;
  }
  bool is_uneven() const { return !input_bounds.empty(); }

  Block block_of(const Action& action, size_t index) const {
    const size_t offset = index * block;
    if (!is_uneven()) {
      return {action, index, shares.start(action.chunk, offset),
              shares.length(action.chunk, offset, block)};
    }
    const auto bounds = action.read == Buffer::kInput ? input_bounds : output_bounds;
    const size_t end = bounds[action.chunk + 1];
    const size_t start = std::min(bounds[action.chunk] + offset, end);
    return {action, index, start, std::min(block, end - start)};
  }
};

// What the executor leaves to the data: how it is cut, and how a block's result comes about.
class Payload {
 public:
  virtual ~Payload() = default;

  const Cut& cut() const { return cut_; }

  // Where the block's one incoming message would be stored as it is, or null.
  virtual std::byte* landing_place(const Block& block) const = 0;

  // Combines and stores. `inputs` holds the received messages, and may be changed. Returns the
  // bytes to send, which it may have written to `slot`, the last destination's.
  virtual const std::byte* produce(const Block& block, std::span<const std::byte*> inputs,
                                   std::byte* slot) = 0;

 protected:
  Cut cut_;
};

}  // namespace bucketline
