#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace bucketline::cuda {

inline void require_success(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw Error(text("CUDA could not ", action, ": ", cudaGetErrorString(status)));
}

}  // namespace bucketline::cuda
