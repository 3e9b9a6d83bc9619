// Makes many copies in one launch, and scales the values on the way.
#include <algorithm>

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/vectors.cuh"

namespace bucketline::cuda::kernels {
namespace {

using CopyStripe = Stripe<4>;

struct Batch {
  Copy copies[kCopiesPerLaunch];
  unsigned first_blocks[kCopiesPerLaunch];
  unsigned count;
  double factor;
  double divisor;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) copy_batch(const __grid_constant__ Batch batch) {
  const unsigned index = find_owner(batch.first_blocks, batch.count, blockIdx.x);
  const Copy one = batch.copies[index];
  const size_t block = blockIdx.x - batch.first_blocks[index];
  const Split split(one.to, one.bytes, skew_of(one.from) != skew_of(one.to));

  if (const CopyStripe stripe(split, block); !stripe.is_empty()) {
    if constexpr (std::is_integral_v<T>) {
      stripe.store<uint4>(one.to, stripe.load<uint4>(one.from));
    } else {
      auto elements = stripe.load<T>(one.from);
#pragma unroll
      for (T& value : elements.at) value = rescale(value, batch.factor, batch.divisor);
      stripe.store<T>(one.to, elements);
    }
  }
  if (block == 0 && threadIdx.x * sizeof(T) < split.edge_bytes) {
    const size_t offset = split.offset_of_edge(threadIdx.x * sizeof(T));
    const T value = *reinterpret_cast<const T*>(one.from + offset);
    *reinterpret_cast<T*>(one.to + offset) = rescale(value, batch.factor, batch.divisor);
  }
}

auto scaling_kernel(DType dtype) {
  return pick_by_float(dtype, [](auto zero) { return &copy_batch<decltype(zero)>; });
}

}  // namespace

void copy(std::span<const Copy> copies, const Scaling& scaling, cudaStream_t stream) {
  const auto kernel =
      scaling.changes_values() ? scaling_kernel(scaling.dtype) : &copy_batch<uint8_t>;
  while (!copies.empty()) {
    Batch batch{};
    batch.count = static_cast<unsigned>(std::min(copies.size(), kCopiesPerLaunch));
    batch.factor = scaling.factor;
    batch.divisor = scaling.divisor;
    size_t blocks = 0;
    for (unsigned i = 0; i < batch.count; ++i) {
      batch.copies[i] = copies[i];
      batch.first_blocks[i] = static_cast<unsigned>(blocks);
      blocks += CopyStripe::blocks_for(copies[i].bytes);
    }
    launch(kernel, blocks, kThreads, stream, batch);
    copies = copies.subspan(batch.count);
  }
}

void preload_copy() {
  load_kernel(&copy_batch<uint8_t>);
  for (const DType dtype : kRealFloats) load_kernel(scaling_kernel(dtype));
}

}  // namespace bucketline::cuda::kernels
