#pragma once

#include <array>
#include <cstdint>

// The part of the DLPack 1.x C ABI through which torch describes a tensor without being linked.
namespace bucketline::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;
inline constexpr int32_t kPinnedHost = 3;

enum class Code : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t dimensions;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  std::array<void*, 4> unused;
  // Borrows the tensor's own memory and sizes. Sets a Python error and returns non-zero if it
  // can't.
  int (*describe)(void* python_tensor, Tensor* out);
};

}  // namespace bucketline::dlpack
