#pragma once

#include <cstddef>
#include <vector>

#include "call/call.h"

namespace bucketline::cuda {

// One share's part of a piece, in bytes.
struct Stretch {
  size_t start = 0;  // in the call's vector, which a codec with scales pads to whole cells
  size_t bytes = 0;
  size_t place = 0;  // in the slot
  size_t room = 0;   // there; what exceeds `bytes` is padding
};

// The same stretch of every share, side by side in a slot. As a call of its own it is cut into the
// same shares as the whole call, so each element is summed in the same order.
struct Piece {
  using Stretches = std::vector<Stretch>;  // by chunk

  Call call_in(std::byte* slot, const Call& whole) const;

  Stretches input;
  Stretches output;  // equal to the input, unless the collective is sharded
  Stretches residual;
  // Where tensors begin in the slot, if there are residuals: those are taken up tensor by tensor.
  std::vector<size_t> cuts;
  size_t bytes = 0;
};

// At least one, even of an empty call. Only an all-to-all's ranks may differ in how many.
std::vector<Piece> cut_into_pieces(const Call& call, int chunks, int rank, size_t slot_bytes);

}  // namespace bucketline::cuda
