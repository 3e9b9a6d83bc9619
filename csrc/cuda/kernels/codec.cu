// A step of a compressed all-reduce: unpacking, decoding, summing, encoding and error feedback in
// one pass. A warp takes one cell of one tensor. The arithmetic is that of the host's codecs.
#include <algorithm>

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/vectors.cuh"

namespace bucketline::cuda::kernels {
namespace {

constexpr unsigned kWarpThreads = 32;
constexpr unsigned kWarps = kThreads / kWarpThreads;
constexpr int kPerThread = kCellElements / kWarpThreads;
constexpr unsigned kInfinityBits = 0x7f800000;

using Values = Elements<float, kPerThread>;

struct Batch {
  CodecStep step;
  Segment segments[kSegmentsPerLaunch];
  unsigned first_warps[kSegmentsPerLaunch];
  unsigned count;
  unsigned warps;
};

// A thread's elements of an array: `begin` to `end` of the eight from `first`. The others read as
// zero and are not written.
struct Slice {
  int64_t first;  // negative in a cell that begins before the array
  int begin;
  int end;

  template <typename T>
  using Word = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  template <typename T>
  using Words = Elements<Word<T>, kPerThread * sizeof(T) / sizeof(Word<T>)>;

  template <typename T>
  __device__ bool is_wide(const T* array) const {
    return end - begin == kPerThread &&
           reinterpret_cast<uintptr_t>(array + first) % sizeof(Word<T>) == 0;
  }

  template <typename T>
  __device__ __forceinline__ Values load(const std::byte* address) const {
    const auto* array = reinterpret_cast<const T*>(address);
    Elements<T, kPerThread> elements{};
    if (is_wide(array)) {
      const Words<T> words = *reinterpret_cast<const Words<T>*>(array + first);
      elements = same_bits<decltype(elements)>(words);
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i >= begin && i < end) elements.at[i] = array[first + i];
      }
    }
    Values values;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) values.at[i] = static_cast<float>(widen(elements.at[i]));
    return values;
  }

  template <typename T>
  __device__ __forceinline__ void store(std::byte* address, const Values& values) const {
    auto* array = reinterpret_cast<T*>(address);
    Elements<T, kPerThread> elements;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      elements.at[i] = narrow<T>(static_cast<Wide<T>>(values.at[i]));
    }
    if (is_wide(array)) {
      *reinterpret_cast<Words<T>*>(array + first) = same_bits<Words<T>>(elements);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (i >= begin && i < end) array[first + i] = elements.at[i];
    }
  }
};

// Magnitudes order like their bits, with inf and NaN on top.
__device__ __forceinline__ unsigned magnitude_bits(float value) {
  return same_bits<unsigned>(value) & 0x7fffffffU;
}

__device__ __forceinline__ size_t scale_offset(size_t cells, const Slice& slice) {
  return cells * kCellElements + static_cast<size_t>(slice.first) / kCellElements * sizeof(float);
}

template <typename Wire>
__device__ __forceinline__ Values decode(const std::byte* message, size_t cells, Slice slice) {
  Values values = slice.load<Wire>(message);
  if constexpr (std::is_same_v<Wire, int8_t>) {
    const float scale = *reinterpret_cast<const float*>(message + scale_offset(cells, slice));
#pragma unroll
    for (float& value : values.at) value *= scale;
  }
  return values;
}

// Every thread of the warp must call it.
__device__ __forceinline__ float scale_of_cell(const Values& values) {
  unsigned top = 0;
#pragma unroll
  for (const float value : values.at) top = max(top, magnitude_bits(value));
#pragma unroll
  for (int gap = kWarpThreads / 2; gap > 0; gap /= 2)
    top = max(top, __shfl_xor_sync(~0U, top, gap));
  return top >= kInfinityBits ? same_bits<float>(0x7fc00000U) : same_bits<float>(top) / 127;
}

// Returns what the receivers will decode.
template <typename Wire>
__device__ __forceinline__ Values encode(Values values, std::byte* message, size_t cells,
                                         Slice slice) {
  if constexpr (std::is_same_v<Wire, int8_t>) {
    const float scale = scale_of_cell(values);
    if (threadIdx.x % kWarpThreads == 0) {
      *reinterpret_cast<float*>(message + scale_offset(cells, slice)) = scale;
    }
#pragma unroll
    for (float& value : values.at) {
      // Only a subnormal scale is coarse enough to need the clamp. Adding zero turns -0 into 0.
      value = scale > 0 ? fminf(fmaxf(rintf(value / scale), -127), 127) + 0.0F : 0;
    }
    slice.store<Wire>(message, values);
#pragma unroll
    for (float& value : values.at) value *= scale;
  } else {
    slice.store<Wire>(message, values);
#pragma unroll
    for (float& value : values.at) value = widen(narrow<Wire>(value));
  }
  return values;
}

__device__ __forceinline__ Values add(Values left, const Values& right) {
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) left.at[i] += right.at[i];
  return left;
}

// A non-finite error is dropped, or one overflow would spoil every later call.
__device__ __forceinline__ Values error_of(Values values, const Values& decoded, float factor) {
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float error = (values.at[i] - decoded.at[i]) * factor;
    values.at[i] = magnitude_bits(error) < kInfinityBits ? error : 0;
  }
  return values;
}

__device__ __forceinline__ int clamp_to_slice(int64_t index) {
  return index < 0 ? 0 : index > kPerThread ? kPerThread : static_cast<int>(index);
}

template <typename T, typename Wire>
__global__ void __launch_bounds__(kThreads) code_cells(const __grid_constant__ Batch batch) {
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  if (warp >= batch.warps) return;
  const CodecStep& step = batch.step;
  const unsigned index = find_owner(batch.first_warps, batch.count, warp);
  const Segment segment = batch.segments[index];
  const size_t cell = segment.first / kCellElements + (warp - batch.first_warps[index]);
  const auto position =
      static_cast<int64_t>(cell * kCellElements + threadIdx.x % kWarpThreads * kPerThread);
  const int64_t first = position - static_cast<int64_t>(segment.first);
  const Slice in_tensor{first, clamp_to_slice(-first),
                        clamp_to_slice(static_cast<int64_t>(segment.count) - first)};
  // An int8 cell is one tensor's, padding and all. Other cells may be shared with a neighbour.
  const Slice in_message = std::is_same_v<Wire, int8_t>
                               ? Slice{position, 0, kPerThread}
                               : Slice{position, in_tensor.begin, in_tensor.end};

  Values total{};
#pragma unroll 1
  for (int operand = 0; operand < step.operands.count; ++operand) {
    Values next;
    if (operand == step.operands.local_at) {
      next = in_tensor.load<T>(segment.tensor);
      if (segment.residual != nullptr) next = add(next, in_tensor.load<T>(segment.residual));
    } else {
      next = decode<Wire>(step.operands.received_at(operand), step.cells, in_message);
    }
    total = operand == 0 ? next : add(total, next);
  }
  if (step.divisor != 1) {
#pragma unroll
    for (float& value : total.at) value /= step.divisor;
  }
  if (step.encoded != nullptr) {
    const Values decoded = encode<Wire>(total, step.encoded, step.cells, in_message);
    if (segment.residual != nullptr) {
      in_tensor.store<T>(segment.residual, error_of(total, decoded, step.divisor));
    }
    total = decoded;
  }
  if (step.stores) in_tensor.store<T>(segment.tensor, total);
}

auto kernel_for(Compression compression, DType dtype) {
  return pick_by_float(dtype, [=](auto zero) {
    using T = decltype(zero);
    if constexpr (!kIsHalfWidth<T>) {
      if (compression == Compression::kFp16) return &code_cells<T, __half>;
      if (compression == Compression::kBf16) return &code_cells<T, __nv_bfloat16>;
    }
    return &code_cells<T, int8_t>;
  });
}

}  // namespace

void run_codec(const CodecStep& step, std::span<const Segment> segments, cudaStream_t stream) {
  while (!segments.empty()) {
    Batch batch{};
    batch.step = step;
    batch.count = static_cast<unsigned>(std::min(segments.size(), kSegmentsPerLaunch));
    for (unsigned i = 0; i < batch.count; ++i) {
      batch.segments[i] = segments[i];
      batch.first_warps[i] = batch.warps;
      const size_t reach = segments[i].first % kCellElements + segments[i].count;
      batch.warps += static_cast<unsigned>((reach + kCellElements - 1) / kCellElements);
    }
    launch(kernel_for(step.compression, step.dtype), (batch.warps + kWarps - 1) / kWarps, kThreads,
           stream, batch);
    segments = segments.subspan(batch.count);
  }
}

void preload_codec() {
  for (const auto compression : {Compression::kFp16, Compression::kBf16, Compression::kInt8}) {
    for (const DType dtype : kRealFloats) load_kernel(kernel_for(compression, dtype));
  }
}

}  // namespace bucketline::cuda::kernels
