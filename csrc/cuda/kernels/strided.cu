// Copies a strided tensor to or from the fusion buffer, in the widest words that its
// layout allows.
#include <algorithm>

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/vectors.cuh"

namespace bucketline::cuda::kernels {
namespace {

// A span's dimensions hold two elements or more each, so no tensor has more than this.
constexpr size_t kMostDimensions = 64;
constexpr int kWordsPerThread = 4;
constexpr unsigned kTilesPerBlock = 4;
// Shorter rows leave most of a tile empty, and the caches serve them well enough.
constexpr size_t kShortestRow = 16;

// Sizes, strides and positions count words. Positions are in the tensor's logical order.
struct Walk {
  std::byte* tensor;
  std::byte* buffer;
  size_t begin;
  size_t end;
  Dimension dims[kMostDimensions];  // innermost first
  int dim_count;
  bool fuses;
  size_t row;  // if not 0, positions this far apart are neighbours in memory

  __device__ size_t offset_of(size_t position) const {
    size_t offset = 0;
    for (int i = 0; i < dim_count - 1; ++i) {
      const size_t outer = position / dims[i].size;
      offset += (position - outer * dims[i].size) * dims[i].stride;
      position = outer;
    }
    return offset + position * dims[dim_count - 1].stride;
  }
};

template <typename Word>
__global__ void __launch_bounds__(kThreads) walk_words(const __grid_constant__ Walk walk) {
  const size_t first = size_t{blockIdx.x} * kWordsPerThread * kThreads + threadIdx.x;
  const auto has = [&](int i) { return first + i * kThreads < walk.end - walk.begin; };
  Word* targets[kWordsPerThread];
  Word words[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (!has(i)) continue;
    const size_t index = first + i * kThreads;
    Word* fused = reinterpret_cast<Word*>(walk.buffer) + index;
    Word* spread = reinterpret_cast<Word*>(walk.tensor) + walk.offset_of(walk.begin + index);
    words[i] = *(walk.fuses ? spread : fused);
    targets[i] = walk.fuses ? fused : spread;
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    if (has(i)) *targets[i] = words[i];
  }
}

// A warp turns a square tile in shared memory, so that it moves whole sectors on both sides.
// Asking for only four blocks at once leaves the compiler the registers for a whole row.
template <typename Word>
__global__ void __launch_bounds__(kTilesPerBlock* kWarpThreads, 4)
    turn_tiles(const __grid_constant__ Walk walk) {
  constexpr unsigned kSide = kWarpThreads;
  __shared__ Word tiles[kTilesPerBlock][kSide][kSide + 1];  // the spare column spreads the banks
  __shared__ size_t column_offsets[kTilesPerBlock][kSide];
  const unsigned warp = threadIdx.x / kSide;
  const unsigned lane = threadIdx.x % kSide;
  const size_t across = (walk.row + kSide - 1) / kSide;
  const size_t number = size_t{blockIdx.x} * kTilesPerBlock + warp;
  const size_t column = number % across * kSide;
  const size_t corner = (walk.begin / walk.row + number / across * kSide) * walk.row + column;
  const auto has = [&](unsigned down, unsigned right) {
    const size_t position = corner + down * walk.row + right;
    return column + right < walk.row && position >= walk.begin && position < walk.end;
  };
  column_offsets[warp][lane] = walk.offset_of(column + lane);
  const size_t row_offset = walk.offset_of(corner - column + lane * walk.row);
  __syncwarp();

  // In the tensor a thread takes a row of the tile, and in the buffer a column.
  const auto in_tensor = [&](unsigned i) {
    return reinterpret_cast<Word*>(walk.tensor) + row_offset + column_offsets[warp][i];
  };
  const auto in_buffer = [&](unsigned i) {
    return reinterpret_cast<Word*>(walk.buffer) + (corner + i * walk.row + lane - walk.begin);
  };
  const auto turn = [&](auto from, auto can_read, auto to, auto can_write) {
    Word words[kSide];
#pragma unroll
    for (unsigned i = 0; i < kSide; ++i) words[i] = can_read(i) ? *from(i) : Word{};
#pragma unroll
    for (unsigned i = 0; i < kSide; ++i) tiles[warp][i][lane] = words[i];
    __syncwarp();
#pragma unroll
    for (unsigned i = 0; i < kSide; ++i) {
      if (can_write(i)) *to(i) = tiles[warp][lane][i];
    }
  };
  const auto move = [&](auto has_in_tensor, auto has_in_buffer) {
    if (walk.fuses) return turn(in_tensor, has_in_tensor, in_buffer, has_in_buffer);
    turn(in_buffer, has_in_buffer, in_tensor, has_in_tensor);
  };
  if (has(0, 0) && has(kSide - 1, kSide - 1)) {
    return move([](unsigned) { return true; }, [](unsigned) { return true; });
  }
  move([&](unsigned i) { return has(lane, i); }, [&](unsigned i) { return has(i, lane); });
}

template <size_t kBytes = kVectorBytes>
auto kernel_for(size_t word_bytes, bool turns) {
  if constexpr (kBytes > 1) {
    if (word_bytes < kBytes) return kernel_for<kBytes / 2>(word_bytes, turns);
  }
  if constexpr (kBytes < kVectorBytes) {
    if (turns) return &turn_tiles<WordOf<kBytes>>;
  }
  return &walk_words<WordOf<kBytes>>;
}

}  // namespace

void copy_strided(Direction direction, const Span& tensor, size_t offset, size_t bytes,
                  std::byte* buffer, cudaStream_t stream) {
  size_t all = kVectorBytes | tensor.run | offset | bytes | reinterpret_cast<uintptr_t>(buffer) |
               reinterpret_cast<uintptr_t>(tensor.data);
  for (const Dimension& dim : tensor.dims) all |= dim.stride;
  const size_t word = all & -all;

  Walk walk{.tensor = tensor.data,
            .buffer = buffer,
            .begin = offset / word,
            .end = (offset + bytes) / word,
            .dims = {{tensor.run / word, 1}},
            .dim_count = tensor.run > word ? 1 : 0,
            .fuses = direction == Direction::kFuse,
            .row = 0};
  size_t inner = tensor.run / word;
  for (const auto& [size, stride] : tensor.dims) {
    walk.dims[walk.dim_count++] = {size, stride / word};
    if (stride == word && word < kVectorBytes && inner >= kShortestRow) walk.row = inner;
    inner *= size;
  }
  if (walk.row == 0) {
    const size_t blocks = divide_up(bytes / word, size_t{kWordsPerThread} * kThreads);
    return launch(kernel_for(word, false), blocks, kThreads, stream, walk);
  }
  const size_t rows = divide_up(walk.end, walk.row) - walk.begin / walk.row;
  const size_t tiles = divide_up(rows, kWarpThreads) * divide_up(walk.row, kWarpThreads);
  launch(kernel_for(word, true), divide_up(tiles, kTilesPerBlock), kTilesPerBlock * kWarpThreads,
         stream, walk);
}

void preload_strided() {
  for (size_t word = 1; word <= kVectorBytes; word *= 2) {
    for (const bool turns : {false, true}) load_kernel(kernel_for(word, turns));
  }
}

}  // namespace bucketline::cuda::kernels
