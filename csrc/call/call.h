#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/span.h"
#include "call/request.h"
#include "call/shares.h"
#include "call/signature.h"

namespace bucketline {

// One collective with its memory, on either device.
struct Call {
  Request request;
  DType dtype = DType::kUInt8;
  SpanList output;    // also the input, unless the collective is sharded
  SpanList shards;    // the input of a sharded collective
  SpanList residual;  // rounding errors carried between compressed calls; empty if not wanted

  const SpanList& input() const { return is_sharded(request.collective) ? shards : output; }
  // Of the whole vector: the larger side, in a sharded collective.
  size_t bytes() const { return output.bytes() > shards.bytes() ? output.bytes() : shards.bytes(); }

  // Throws TypeError or ValueError if `rank` cannot run this call.
  void check(int rank, int world_size, int lanes) const;
  Signature signature() const;
};

// The lengths of the runs of elements that start a new cell, and then fill cell after cell.
std::vector<size_t> cell_runs(const Call& call);
// The shares of a compressed call, in cells.
Shares cut_into_cells(const Call& call, size_t chunks);

}  // namespace bucketline
