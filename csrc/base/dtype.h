#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace bucketline {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  // These have no arithmetic. The host reduces bools as bits.
  kInt16,
  kBool,
};

inline constexpr std::array<std::string_view, 12> kDTypeNames = {
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
    "int8",    "uint8",    "int32",   "int64",   "int16",     "bool"};

constexpr std::string_view name(DType dtype) {
  return kDTypeNames[static_cast<size_t>(dtype)];
}

constexpr size_t size_of(DType dtype) {
  constexpr std::array<size_t, kDTypeNames.size()> kSizes = {2, 2, 4, 8, 8, 16, 1, 1, 4, 8, 2, 1};
  return kSizes[static_cast<size_t>(dtype)];
}

constexpr bool is_real_float(DType dtype) {
  return dtype <= DType::kFloat64;
}

constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

constexpr bool is_reducible(DType dtype) {
  return dtype <= DType::kInt64;
}

// Complex numbers are summed as pairs of reals.
constexpr DType scalar_of(DType dtype) {
  if (dtype == DType::kComplex64) return DType::kFloat32;
  return dtype == DType::kComplex128 ? DType::kFloat64 : dtype;
}

}  // namespace bucketline
