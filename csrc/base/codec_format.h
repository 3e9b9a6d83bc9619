#pragma once

#include <cstddef>

#include "base/dtype.h"
#include "base/request.h"

namespace bucketline {

// Compressed data travels in cells of this many elements. With int8 each tensor starts a new cell,
// so that no tensor shares a scale with its neighbour.
inline constexpr size_t kCellElements = 256;

// An int8 cell is a float32 scale, then the elements: value = scale * element, where scale is the
// largest magnitude over 127. A cell that holds an inf or a NaN has the scale NaN.
constexpr size_t cell_bytes(Compression compression) {
  return compression == Compression::kInt8 ? sizeof(float) + kCellElements : 2 * kCellElements;
}

// A 16-bit tensor gains nothing from a 16-bit codec, and travels as it is.
constexpr bool shrinks(Compression compression, DType dtype) {
  return compression == Compression::kInt8 ||
         (compression != Compression::kNone && size_of(dtype) > 2);
}

}  // namespace bucketline
