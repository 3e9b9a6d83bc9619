#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/span.h"
#include "call/codec_format.h"
#include "call/request.h"

// Each function puts kernels on a stream and returns. An address need only be aligned to its
// elements. Complex numbers are handled as pairs of reals.
namespace bucketline::cuda::kernels {

// A floating-point element becomes element * factor / divisor, in float32 or wider.
struct Scaling {
  DType dtype = DType::kUInt8;
  double factor = 1;
  double divisor = 1;

  bool changes_values() const { return factor != 1 || divisor != 1; }
};

struct Copy {
  const std::byte* from;
  std::byte* to;
  size_t bytes;
};

// As many as fit in a kernel's 4 KiB of arguments, which spares a table in device memory.
inline constexpr size_t kCopiesPerLaunch = 128;

// Copies to or from the fusion buffer, or scales in place. No copy may be empty.
void copy(std::span<const Copy> copies, const Scaling& scaling, cudaStream_t stream);

enum class Direction : uint8_t { kFuse, kUnfuse };

// Moves `bytes` of a tensor, from `offset` in its logical order on, to or from `buffer`.
void copy_strided(Direction direction, const Span& tensor, size_t offset, size_t bytes,
                  std::byte* buffer, cudaStream_t stream);

// A step's operands, left to right. Those that were received lie `stride` bytes apart, a multiple
// of 16, and the local one stands among them at `local_at`.
struct Operands {
  static constexpr int kNoLocal = -1;

  int count = 0;
  int local_at = kNoLocal;
  const std::byte* received = nullptr;
  size_t stride = 0;

  __host__ __device__ bool has_local() const { return local_at != kNoLocal; }
  __host__ __device__ const std::byte* received_at(int operand) const {
    return received + (has_local() && operand > local_at ? operand - 1 : operand) * stride;
  }
};

// Operands beyond this many take the last one's scale.
inline constexpr size_t kDistinctScales = 32;

struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Operands operands;
  const std::byte* local = nullptr;
  std::byte* result = nullptr;  // may be `local`
  size_t bytes = 0;
  // For `avg`: the result is (sum of scale * operand) / divisor.
  std::span<const float> scales;
  double divisor = 1;
};

void reduce(const Reduction& reduction, cudaStream_t stream);

// Elements of one tensor that fill a compressed message from element `first` on.
struct Segment {
  std::byte* tensor;
  std::byte* residual;  // or null
  size_t first;
  size_t count;
};

inline constexpr size_t kSegmentsPerLaunch = 96;

// One step of a compressed all-reduce, straight from and to the tensors. It sums its operands in
// float32, decoding those received, and divides. With `takes_up` the local one first takes up its
// residual. With `encoded` it then encodes the result, adopts the decoded value and adds the error
// to what is left of the residual. With `stores` it writes the value to the tensors.
//
// An int8 message holds the elements of all its cells and then their scales, which keeps the
// elements aligned. An int4 message is a row of cells, as on the host.
struct CodecStep {
  Compression compression = Compression::kInt8;
  DType dtype = DType::kFloat32;
  Operands operands;
  size_t cells = 0;
  std::byte* encoded = nullptr;
  bool stores = false;
  float divisor = 1;
  float headroom = 1;  // by which the operands have been divided already
  bool takes_up = true;
  ResidualLimit limit = {};
};

void run_codec(const CodecStep& step, std::span<const Segment> segments, cudaStream_t stream);

void preload_copy();
void preload_strided();
void preload_reduce();
void preload_codec();

// Loads every kernel on the current device. A first launch would do that, but may wait for the
// whole device, and so for an NCCL kernel that in turn waits for this rank.
inline void preload() {
  preload_copy();
  preload_strided();
  preload_reduce();
  preload_codec();
}

}  // namespace bucketline::cuda::kernels
