// The element types, and what each is computed in.
#pragma once

#include "cuda/kernels/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "base/dtype.h"

namespace bucketline::cuda::kernels {

template <typename T>
inline constexpr bool kIsHalfWidth = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <typename T>
using Wide = std::conditional_t<kIsHalfWidth<T>, float, T>;

template <typename T>
__device__ __forceinline__ Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <typename T>
__device__ __forceinline__ T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

template <typename T>
__device__ __forceinline__ T rescale(T value, double factor, double divisor) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    const Wide<T> scaled = widen(value) * static_cast<Wide<T>>(factor);
    return narrow<T>(divisor == 1 ? scaled : scaled / static_cast<Wide<T>>(divisor));
  }
}

inline constexpr DType kRealFloats[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                        DType::kFloat64};

// Returns pick(T{}), where T is the type of the real numbers that make up `dtype`.
template <typename Pick>
auto pick_by_float(DType dtype, Pick pick) {
  switch (scalar_of(dtype)) {
    case DType::kFloat16:
      return pick(__half{});
    case DType::kBFloat16:
      return pick(__nv_bfloat16{});
    case DType::kFloat32:
      return pick(float{});
    case DType::kFloat64:
      return pick(double{});
    default:
      throw TypeError(text("expected a floating-point type; got ", name(dtype)));
  }
}

}  // namespace bucketline::cuda::kernels
