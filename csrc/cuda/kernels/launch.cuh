// The only part of the kernels that needs nvcc. The tests' stand-in has a file of the same name.
#pragma once

#include <cuda_runtime.h>

#include "cuda/status.h"

namespace bucketline::cuda::kernels {

template <typename Arguments>
void launch(void (*kernel)(Arguments), size_t blocks, unsigned threads, cudaStream_t stream,
            Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "more would need CUDA 12.1 and its driver");
  void* addresses[] = {&arguments};
  require_success(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads),
                                   addresses, 0, stream),
                  "launch a kernel");
}

template <typename Arguments>
void load_kernel(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes{};
  require_success(
      cudaFuncGetAttributes(&attributes, kernel),
      "load Bucketline's kernels; `bucketline info` lists the GPUs they were built for");
}

}  // namespace bucketline::cuda::kernels
