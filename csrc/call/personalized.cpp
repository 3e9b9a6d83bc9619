#include "call/personalized.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "base/error.h"
#include "call/overlap.h"

namespace bucketline {
namespace {

void settle_side(const char* side, size_t elements, size_t ranks, std::vector<size_t>& sizes) {
  if (sizes.empty()) {
    if (elements % ranks != 0) {
      throw ValueError(text("all_to_all cannot cut an ", side, " of ", elements, " elements into ",
                            ranks, " equal shares; pass ", side, "_sizes"));
    }
    sizes.assign(ranks, elements / ranks);
  }
  if (sizes.size() != ranks) {
    throw ValueError(
        text(side, "_sizes needs one size for each of ", ranks, " ranks; got ", sizes.size()));
  }
  size_t total = 0;
  bool overflows = false;
  for (const size_t size : sizes) overflows |= __builtin_add_overflow(total, size, &total);
  if (overflows || total != elements) {
    throw ValueError(text(side, "_sizes count elements, so they must add up to the ", side, "'s ",
                          elements, "; got ", overflows ? "more" : text(total)));
  }
}

void settle_all_to_all(Call& call, size_t rank, size_t ranks) {
  settle_side("input", call.shards.bytes() / size_of(call.dtype), ranks, call.input_sizes);
  settle_side("output", call.output.bytes() / size_of(call.dtype), ranks, call.output_sizes);
  if (call.input_sizes[rank] != call.output_sizes[rank]) {
    throw ValueError(text("in this all_to_all, rank ", rank, " sends itself ",
                          call.input_sizes[rank], " elements but expects ",
                          call.output_sizes[rank]));
  }
  const bool is_in_place =
      call.input_sizes == call.output_sizes && lies_at(call.shards, call.output, 0);
  if (!is_in_place && intersect(call.output, call.shards)) {
    throw ValueError(
        "output and input overlap in memory; they may only if they are the same tensors with the "
        "same sizes");
  }
}

}  // namespace

void settle_sizes(Call& call, int rank, int world_size) {
  const Request& request = call.request;
  if (request.collective == Collective::kAllToAll) return settle_all_to_all(call, rank, world_size);
  const bool gathers = request.collective == Collective::kGather;
  const size_t count = call.share().bytes() / size_of(call.dtype);
  // A share keeps the number of the rank that has it by itself.
  std::vector<size_t>& of_share = gathers ? call.input_sizes : call.output_sizes;
  std::vector<size_t>& of_whole = gathers ? call.output_sizes : call.input_sizes;
  of_share.assign(world_size, 0);
  of_share[rank] = count;
  of_whole.assign(world_size, rank == request.root ? count : 0);
}

}  // namespace bucketline
