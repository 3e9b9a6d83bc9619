#pragma once

#include <cstddef>
#include <span>

#include "base/dtype.h"
#include "call/codec_format.h"
#include "call/request.h"
#include "kernels/lossless/format.h"

namespace bucketline {

// Combines the inputs element by element, left to right. 16-bit types are combined in float32 and
// rounded once. An output may be the same memory as an input.
struct Reduction {
  const std::byte* const* inputs = nullptr;
  size_t input_count = 0;
  const double* scales = nullptr;  // for avg: one for each input
  double divisor = 1;              // for avg
  std::byte* output = nullptr;
  std::byte* second_output = nullptr;  // may be null
  size_t bytes = 0;
};

using Reducer = void (*)(const Reduction&);

// One build of every kernel. All builds give the same bits, so ranks may differ in processor.
struct Kernels {
  const char* instruction_set;
  Reducer (*reducer)(DType dtype, ReduceOp op);

  // Between `count` elements of a real floating-point type and float32.
  void (*widen)(DType dtype, const std::byte* from, size_t count, float* to);
  void (*narrow)(DType dtype, const float* from, size_t count, std::byte* to);

  // These work on whole cells; see call/codec_format.h.
  void (*encode)(Compression codec, const float* values, size_t cells, std::byte* to);
  void (*decode)(Compression codec, const std::byte* from, size_t cells, float* values);
  void (*add)(const float* addend, size_t cells, float* values);
  void (*divide)(float divisor, size_t cells, float* values);
  // residual += (values - decoded) * factor, where that product is finite.
  void (*keep_error)(const float* values, const float* decoded, float factor, size_t cells,
                     float* residual);

  // On `count` elements of one cell and one tensor. It leaves in `residual` what has to wait.
  void (*take_up)(ResidualLimit limit, size_t count, float* residual, float* values);

  // The lossless codec. `packed` has room for `bytes`. Returns how many it holds, or 0 if the data
  // does not shrink.
  size_t (*pack)(Packing packing, const std::byte* data, size_t bytes, std::byte* packed);
  // False unless `packed` is a whole message of `bytes`. It stays within both, whatever they hold.
  bool (*unpack)(const std::byte* packed, size_t packed_bytes, std::byte* data, size_t bytes);
};

// The builds that this processor can run, fastest first.
std::span<const Kernels* const> usable_kernels();

inline const Kernels& kernels() {
  return *usable_kernels().front();
}

}  // namespace bucketline
