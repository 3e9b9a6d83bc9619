#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/span.h"
#include "call/request.h"
#include "call/shares.h"
#include "call/signature.h"

namespace bucketline {

// One collective or transfer with its memory, on either device.
struct Call {
  Request request;
  DType dtype = DType::kUInt8;
  SpanList output;    // also the input, unless the collective is sharded
  SpanList shards;    // the input of a sharded collective
  SpanList residual;  // rounding errors carried between compressed calls; empty if not wanted
  uint64_t tag = 0;   // of a transfer
  // The elements of each share, in a personalized collective: see personalized.h.
  std::vector<size_t> input_sizes;
  std::vector<size_t> output_sizes;

  const SpanList& input() const { return is_sharded(request.collective) ? shards : output; }
  // The two sides of a sharded collective other than an all-to-all.
  const SpanList& whole() const { return gathers() ? output : shards; }
  const SpanList& share() const { return gathers() ? shards : output; }
  bool gathers() const {
    return request.collective == Collective::kAllGather ||
           request.collective == Collective::kGather;
  }
  // Of the whole vector: the larger side, in a sharded collective.
  size_t bytes() const { return output.bytes() > shards.bytes() ? output.bytes() : shards.bytes(); }

  // Throws TypeError or ValueError if `rank` cannot run the request on these tensors.
  void check(int rank, int world_size) const;
  Signature signature() const;
};

}  // namespace bucketline
