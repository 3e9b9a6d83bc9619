#pragma once

#include <bit>
#include <optional>

#include "call/call.h"
#include "call/codec_format.h"
#include "kernels/lossless/format.h"

namespace bucketline {

constexpr uint32_t float_bytes_of(DType dtype) {
  const DType scalar = scalar_of(dtype);
  return is_real_float(scalar) ? static_cast<uint32_t>(size_of(scalar)) : 0;
}

// What the lossless codec may assume of a call's messages. None if they must travel as they are.
inline std::optional<Packing> packing_of(const Call& call, int world_size) {
  const Request& request = call.request;
  if (request.as_is) return std::nullopt;
  if (shrinks(request.compression, call.dtype)) {
    return Packing{.float_bytes = has_scales(request.compression) ? 0U : 2U};
  }
  // Dividing by a power of two leaves a mantissa as it is.
  const auto ranks = static_cast<uint32_t>(world_size);
  const bool may_average = request.op == ReduceOp::kAvg || request.half == Half::kAllGather;
  return Packing{float_bytes_of(call.dtype), may_average ? ranks >> std::countr_zero(ranks) : 1};
}

}  // namespace bucketline
