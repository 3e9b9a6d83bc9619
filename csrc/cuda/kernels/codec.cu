// A step of a compressed all-reduce: loading, decoding, summing, encoding and error feedback in
// one pass. A warp takes a few cells of one tensor. The arithmetic is that of the host's codecs.
#include <algorithm>

#include "call/int4_format.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/vectors.cuh"

namespace bucketline::cuda::kernels {
namespace {

constexpr unsigned kWarps = kThreads / kWarpThreads;
// More cells keep more loads in flight, but their registers leave room for fewer warps.
constexpr int kCellsPerWarp = 2;
constexpr int kPerCell = kCellElements / kWarpThreads;  // one thread's elements
constexpr unsigned kInfinityBits = 0x7f800000;

// What a message is made of: 16-bit floats, int8_t, or these.
using Int4Cell = int4_format::Cell;
template <typename Wire>
constexpr bool kIsInt4 = std::is_same_v<Wire, Int4Cell>;
// With slices of width 1, a thread holds one element of each subcell, and so one word of codes.
static_assert(int4_format::kSubcellElements == kWarpThreads);

struct Batch {
  CodecStep step;
  Segment segments[kSegmentsPerLaunch];
  unsigned first_warps[kSegmentsPerLaunch];
  unsigned count;
  unsigned warps;
};

// A thread's elements of `kCells` cells. The threads of a warp take turns, `kWidth` elements each,
// so that every access of the warp covers whole sectors of memory. If `kIsCut`, only the elements
// from `begin` to `end` exist; the others read as zero and are not written.
template <int kCells, int kWidth, bool kIsCut>
struct Slice {
  static constexpr int kCellCount = kCells;
  static constexpr int kCount = kCells * kPerCell;
  using Values = Elements<float, kCount>;
  template <typename T>
  using Word = WordOf<kWidth * sizeof(T)>;

  int64_t first;  // where the cells begin in an array; negative if before it
  int begin = 0;
  int end = kCells * kCellElements;

  __device__ static int index_of(int access) {
    return static_cast<int>(access * kWarpThreads + threadIdx.x % kWarpThreads) * kWidth;
  }
  __device__ bool has(int access) const {
    return !kIsCut || (index_of(access) >= begin && index_of(access) < end);
  }

  template <typename T>
  __device__ __forceinline__ Values load(const std::byte* address) const {
    const T* array = reinterpret_cast<const T*>(address) + first;
    Elements<Word<T>, kCount / kWidth> words{};
#pragma unroll
    for (int i = 0; i < kCount / kWidth; ++i) {
      if (has(i)) words.at[i] = *reinterpret_cast<const Word<T>*>(array + index_of(i));
    }
    const auto elements = same_bits<Elements<T, kCount>>(words);
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.at[i] = static_cast<float>(widen(elements.at[i]));
    return values;
  }

  template <typename T>
  __device__ __forceinline__ void store(std::byte* address,
                                        const Elements<T, kCount>& elements) const {
    T* array = reinterpret_cast<T*>(address) + first;
    const auto words = same_bits<Elements<Word<T>, kCount / kWidth>>(elements);
#pragma unroll
    for (int i = 0; i < kCount / kWidth; ++i) {
      if (has(i)) *reinterpret_cast<Word<T>*>(array + index_of(i)) = words.at[i];
    }
  }
};

template <typename T, int kCount>
__device__ __forceinline__ Elements<T, kCount> rounded(const Elements<float, kCount>& values) {
  Elements<T, kCount> elements;
#pragma unroll
  for (int i = 0; i < kCount; ++i) elements.at[i] = narrow<T>(static_cast<Wide<T>>(values.at[i]));
  return elements;
}

// Magnitudes order like their bits, with inf and NaN on top.
__device__ __forceinline__ unsigned magnitude_bits(float value) {
  return same_bits<unsigned>(value) & 0x7fffffffU;
}

__device__ __forceinline__ size_t scales_offset(size_t cells, int64_t first) {
  return cells * kCellElements + static_cast<size_t>(first) / kCellElements * sizeof(float);
}

template <typename Wire, typename Part>
  requires kIsInt4<Wire>
__device__ __forceinline__ auto decode(const std::byte* message, size_t /*cells*/, Part part) {
  const auto* from = reinterpret_cast<const Int4Cell*>(message) + part.first / kCellElements;
  typename Part::Values values;
#pragma unroll
  for (int cell = 0; cell < Part::kCellCount; ++cell) {
    const uint32_t codes = from[cell].codes[threadIdx.x % kWarpThreads];
#pragma unroll
    for (int i = 0; i < kPerCell; ++i) {
      const float level = int4_format::level_of(codes >> (i * int4_format::kCodeBits) & 15U);
      values.at[cell * kPerCell + i] =
          level * same_bits<float>(uint32_t{from[cell].scales[i]} << 16U);
    }
  }
  return values;
}

template <typename Wire, typename Part>
  requires(!kIsInt4<Wire>)
__device__ __forceinline__ auto decode(const std::byte* message, size_t cells, Part part) {
  auto values = part.template load<Wire>(message);
  if constexpr (std::is_same_v<Wire, int8_t>) {
    const auto* scales = reinterpret_cast<const float*>(message + scales_offset(cells, part.first));
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) values.at[i] *= scales[i / kPerCell];
  }
  return values;
}

// Every thread of the warp must call it.
template <typename Values>
__device__ __forceinline__ unsigned largest_in_cell(const Values& values, int cell) {
  unsigned top = 0;
#pragma unroll
  for (int i = 0; i < kPerCell; ++i) top = max(top, magnitude_bits(values.at[cell * kPerCell + i]));
  return largest_in_warp(top);
}

template <typename Values>
__device__ __forceinline__ float scale_of_cell(const Values& values, int cell) {
  const unsigned top = largest_in_cell(values, cell);
  return top >= kInfinityBits ? same_bits<float>(0x7fc00000U) : same_bits<float>(top) / 127;
}

// Lowers `left`, which says for each cell what part of its residual stays for a later call.
template <int kCount, int kCells>
__device__ __forceinline__ void take_up(ResidualLimit limit,
                                        const Elements<float, kCount>& residual,
                                        Elements<float, kCount>& values,
                                        Elements<float, kCells>& left) {
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    const auto top = same_bits<float>(largest_in_cell(values, cell));
    const auto largest = same_bits<float>(largest_in_cell(residual, cell));
    if (top == 0) continue;
    left.at[cell] = 0;
    if (largest <= limit.share * (top < limit.floor ? limit.floor : top)) {
      left.at[cell] = limit.held_back;
#pragma unroll
      for (int i = cell * kPerCell; i < (cell + 1) * kPerCell; ++i) {
        values.at[i] += residual.at[i] * (1 - limit.held_back);
      }
    }
  }
}

template <int kCount>
__device__ __forceinline__ bool all_equal(const Elements<float, kCount>& values, float wanted) {
  bool is_equal = true;
#pragma unroll
  for (const float value : values.at) is_equal &= value == wanted;
  return is_equal;
}

// What stays of the residual. It is read again, so that it takes no registers meanwhile.
template <typename T, int kCells, typename Part>
__device__ __forceinline__ auto waiting(const std::byte* residual,
                                        const Elements<float, kCells>& left, Part part) {
  typename Part::Values values{};
  if (all_equal(left, 0)) return values;
  values = part.template load<T>(residual);
#pragma unroll
  for (int i = 0; i < Part::kCount; ++i) {
    const float factor = left.at[i / kPerCell];
    values.at[i] = factor == 0 ? 0 : values.at[i] * factor;
  }
  return values;
}

// Both forms return what the receivers will decode.
template <typename Wire, typename Part, typename Values>
  requires kIsInt4<Wire>
__device__ __forceinline__ Values encode(Values values, std::byte* message, size_t /*cells*/,
                                         Part part) {
  auto* to = reinterpret_cast<Int4Cell*>(message) + part.first / kCellElements;
  const unsigned thread = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int cell = 0; cell < Part::kCellCount; ++cell) {
    uint32_t codes = 0;
    uint32_t own_scale = 0;  // thread i writes that of subcell i
#pragma unroll
    for (unsigned i = 0; i < kPerCell; ++i) {
      float& value = values.at[cell * kPerCell + i];
      const uint32_t key = int4_format::sort_key(same_bits<uint32_t>(value));
      const uint32_t bits = int4_format::scale_bits(largest_in_warp(key));
      const auto scale = same_bits<float>(bits);
      const uint32_t code = bits == 0 ? 0 : int4_format::code_of(value / scale);
      codes |= code << (i * int4_format::kCodeBits);
      if (thread == i) own_scale = bits;
      value = int4_format::level_of(code) * scale;
    }
    if (thread < kPerCell) to[cell].scales[thread] = static_cast<uint16_t>(own_scale >> 16U);
    to[cell].codes[thread] = codes;
  }
  return values;
}

template <typename Wire, typename Part, typename Values>
  requires(!kIsInt4<Wire>)
__device__ __forceinline__ Values encode(Values values, std::byte* message, size_t cells,
                                         Part part) {
  Elements<Wire, Part::kCount> encoded;
  if constexpr (std::is_same_v<Wire, int8_t>) {
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    auto* scales = reinterpret_cast<float*>(message + scales_offset(cells, part.first));
#pragma unroll
    for (int cell = 0; cell < Part::kCellCount; ++cell) {
      const float scale = scale_of_cell(values, cell);
      if (threadIdx.x % kWarpThreads == 0) scales[cell] = scale;
#pragma unroll
      for (int i = cell * kPerCell; i < (cell + 1) * kPerCell; ++i) {
        // Only a subnormal scale is coarse enough to need the clamp.
        const float level = fminf(fmaxf(values.at[i] / scale, -127), 127);
        const float shifted = scale > 0 ? level + kRounder : kRounder;
        encoded.at[i] = static_cast<int8_t>(same_bits<unsigned>(shifted));
        values.at[i] = (shifted - kRounder) * scale;
      }
    }
  } else {
    encoded = rounded<Wire>(values);
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) values.at[i] = widen(encoded.at[i]);
  }
  part.store(message, encoded);
  return values;
}

template <int kCount>
__device__ __forceinline__ auto add(Elements<float, kCount> left,
                                    const Elements<float, kCount>& right) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) left.at[i] += right.at[i];
  return left;
}

// A non-finite error is dropped, or one overflow would spoil every later call.
template <int kCount>
__device__ __forceinline__ auto error_of(Elements<float, kCount> values,
                                         const Elements<float, kCount>& decoded, float factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float error = (values.at[i] - decoded.at[i]) * factor;
    values.at[i] = magnitude_bits(error) < kInfinityBits ? error : 0;
  }
  return values;
}

template <typename T, typename Wire, typename Part>
__device__ __forceinline__ void code(const CodecStep& step, const Segment& segment, Part in_tensor,
                                     Part in_message) {
  Elements<float, Part::kCellCount> left;
#pragma unroll
  for (float& part : left.at) part = 1;
  const auto fetch = [&](int operand) {
    if (operand != step.operands.local_at) {
      return decode<Wire>(step.operands.received_at(operand), step.cells, in_message);
    }
    auto own = in_tensor.template load<T>(segment.tensor);
    if (segment.residual != nullptr && step.takes_up) {
      take_up(step.limit, in_tensor.template load<T>(segment.residual), own, left);
    }
    return own;
  };
  auto total = fetch(0);
#pragma unroll 1
  for (int operand = 1; operand < step.operands.count; ++operand) {
    total = add(total, fetch(operand));
  }
  if (step.divisor != 1) {
#pragma unroll
    for (float& value : total.at) value /= step.divisor;
  }
  if (step.encoded != nullptr) {
    const auto decoded = encode<Wire>(total, step.encoded, step.cells, in_message);
    if (segment.residual != nullptr) {
      const auto error = error_of(total, decoded, step.divisor * step.headroom);
      const auto kept = waiting<T>(segment.residual, left, in_tensor);
      in_tensor.store(segment.residual, rounded<T>(add(kept, error)));
    }
    total = decoded;
  } else if (!all_equal(left, 1)) {
    in_tensor.store(segment.residual, rounded<T>(waiting<T>(segment.residual, left, in_tensor)));
  }
  if (step.stores) in_tensor.store(segment.tensor, rounded<T>(total));
}

template <typename T, typename Wire>
__global__ void __launch_bounds__(kThreads) code_cells(const __grid_constant__ Batch batch) {
  constexpr int64_t kCell = kCellElements;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
  if (warp >= batch.warps) return;
  const unsigned index = find_owner(batch.first_warps, batch.count, warp);
  const Segment segment = batch.segments[index];
  const auto start = static_cast<int64_t>(segment.first);
  const auto count = static_cast<int64_t>(segment.count);
  // In the tensor. Adding `start` gives the place in the message.
  int64_t first = (warp - batch.first_warps[index]) * (kCellsPerWarp * kCell) - start % kCell;
  const int64_t end = first + kCellsPerWarp * kCell;

  constexpr int kWidth = kIsInt4<Wire> ? 1 : kVectorBytes / sizeof(T);
  const auto is_aligned = [&](const std::byte* array) {
    return array == nullptr || (skew_of(array) + first * sizeof(T)) % (kWidth * sizeof(T)) == 0;
  };
  if (first >= 0 && end <= count && is_aligned(segment.tensor) && is_aligned(segment.residual)) {
    using Whole = Slice<kCellsPerWarp, kWidth, false>;
    return code<T, Wire>(batch.step, segment, Whole{first}, Whole{start + first});
  }
#pragma unroll 1
  for (; first < end && first < count; first += kCell) {
    using Cut = Slice<1, 1, true>;
    const Cut in_tensor{first, static_cast<int>(first < 0 ? -first : 0),
                        static_cast<int>(count - first < kCell ? count - first : kCell)};
    // A cell with scales is one tensor's, padding and all. Others may be shared with a neighbour.
    const Cut in_message = std::is_same_v<Wire, int8_t> || kIsInt4<Wire>
                               ? Cut{start + first}
                               : Cut{start + first, in_tensor.begin, in_tensor.end};
    code<T, Wire>(batch.step, segment, in_tensor, in_message);
  }
}

auto kernel_for(Compression compression, DType dtype) {
  return pick_by_float(dtype, [=](auto zero) {
    using T = decltype(zero);
    if constexpr (!kIsHalfWidth<T>) {
      if (compression == Compression::kFp16) return &code_cells<T, __half>;
      if (compression == Compression::kBf16) return &code_cells<T, __nv_bfloat16>;
    }
    if (compression == Compression::kInt4) return &code_cells<T, Int4Cell>;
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
      batch.warps += static_cast<unsigned>(divide_up(reach, kCellsPerWarp * kCellElements));
    }
    launch(kernel_for(step.compression, step.dtype), divide_up(batch.warps, kWarps), kThreads,
           stream, batch);
    segments = segments.subspan(batch.count);
  }
}

void preload_codec() {
  for (const auto compression :
       {Compression::kFp16, Compression::kBf16, Compression::kInt8, Compression::kInt4}) {
    for (const DType dtype : kRealFloats) load_kernel(kernel_for(compression, dtype));
  }
}

}  // namespace bucketline::cuda::kernels
