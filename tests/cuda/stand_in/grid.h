// Runs a kernel's threads one after another, or a warp at a time on fibers if they exchange values.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace bucketline::stand_in {

inline uint3 blockIdx;
inline uint3 threadIdx;

cudaError_t load_kernel(const void* kernel);
cudaError_t launch_grid(const void* kernel, size_t blocks, unsigned threads, cudaStream_t stream,
                        std::function<void()> thread);

// Returns the value of the thread whose number in the warp differs by the bits of `gap`.
unsigned swap_in_warp(unsigned members, unsigned value, int gap);

}  // namespace bucketline::stand_in
