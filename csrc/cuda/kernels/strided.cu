// Packs and unpacks a tensor whose elements do not lie together, one element a thread.
#include <algorithm>

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/vectors.cuh"

namespace bucketline::cuda::kernels {
namespace {

// A span's dimensions hold two elements or more each, so no tensor has more than this.
constexpr size_t kMostDimensions = 64;

struct Walk {
  std::byte* tensor;
  std::byte* buffer;
  size_t bytes;
  size_t run;
  Dimension dims[kMostDimensions];
  int dim_count;
  Direction direction;
  double factor;
  double divisor;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) walk_tensor(const __grid_constant__ Walk walk) {
  const size_t position = (size_t{blockIdx.x} * kThreads + threadIdx.x) * sizeof(T);
  if (position >= walk.bytes) return;
  std::byte* address = walk.tensor + position % walk.run;
  size_t index = position / walk.run;
  for (int i = 0; i < walk.dim_count; ++i) {
    address += index % walk.dims[i].size * walk.dims[i].stride;
    index /= walk.dims[i].size;
  }
  auto* element = reinterpret_cast<T*>(address);
  auto* packed = reinterpret_cast<T*>(walk.buffer + position);
  const bool packs = walk.direction == Direction::kPack;
  *(packs ? packed : element) = rescale(*(packs ? element : packed), walk.factor, walk.divisor);
}

auto scaling_kernel(DType dtype) {
  return pick_by_float(dtype, [](auto zero) { return &walk_tensor<decltype(zero)>; });
}

auto plain_kernel(size_t element_bytes) {
  if (element_bytes == 1) return &walk_tensor<uint8_t>;
  if (element_bytes == 2) return &walk_tensor<uint16_t>;
  return element_bytes == 4 ? &walk_tensor<uint32_t> : &walk_tensor<uint64_t>;
}

}  // namespace

void copy_strided(Direction direction, const Span& tensor, std::byte* buffer,
                  const Scaling& scaling, cudaStream_t stream) {
  const auto dim_count = static_cast<int>(tensor.dims.size());
  Walk walk{tensor.data, buffer,    tensor.bytes,   tensor.run,     {},
            dim_count,   direction, scaling.factor, scaling.divisor};
  std::ranges::copy(tensor.dims, walk.dims);
  const size_t element_bytes = size_of(scalar_of(scaling.dtype));
  const auto kernel =
      scaling.changes_values() ? scaling_kernel(scaling.dtype) : plain_kernel(element_bytes);
  launch(kernel, (tensor.bytes / element_bytes + kThreads - 1) / kThreads, kThreads, stream, walk);
}

void preload_strided() {
  for (const size_t element_bytes : {1, 2, 4, 8}) load_kernel(plain_kernel(element_bytes));
  for (const DType dtype : kRealFloats) load_kernel(scaling_kernel(dtype));
}

}  // namespace bucketline::cuda::kernels
