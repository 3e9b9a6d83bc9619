// Test data of any dtype, and device memory to hold it.
#pragma once

#include <cstddef>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "cuda/runtime.h"

namespace bucketline::testing {

using Bytes = std::vector<std::byte>;
using Random = std::mt19937;

enum class Flavour : uint8_t {
  kRough,    // floats whose sums round, so that the order shows; any integers
  kSpecial,  // the same with an occasional inf, NaN, signed zero, subnormal or huge number
  kExact,    // 1, -1, 2 and -2: sums and products of eight are exact in any order
};

Bytes random_values(DType dtype, size_t count, Flavour flavour, Random& random);

// Scales stretches of real values, so that residuals are added in some cells, are dropped in others
// and wait in the rest.
void vary_magnitudes(DType dtype, Bytes& values, Random& random);

// Throws unless the bits are equal. NaNs count as equal, since processors differ in their payloads.
void check_same(DType dtype, std::span<const std::byte> actual, std::span<const std::byte> expected,
                const std::string& what);

// Device memory that ends with its contents, so that a sanitizer sees any access beyond them.
class DeviceBytes {
 public:
  explicit DeviceBytes(size_t bytes) : memory_(cuda::allocate(bytes)), bytes_(bytes) {}
  // Blocks until the copy is there.
  explicit DeviceBytes(const Bytes& contents);

  std::byte* data() const { return memory_.get(); }

  // These two only enqueue. The host's memory must live until they have run.
  void upload(const Bytes& contents, cudaStream_t stream) const;
  void download(Bytes& contents, cudaStream_t stream) const;
  // Waits for the default stream.
  Bytes read() const;

 private:
  cuda::DeviceMemory memory_;
  size_t bytes_;
};

}  // namespace bucketline::testing
