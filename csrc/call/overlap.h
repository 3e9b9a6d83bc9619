#pragma once

#include <initializer_list>

#include "base/span.h"

namespace bucketline {

// Whether any byte of memory occurs twice in these lists. Spans that interleave without touching,
// such as two columns of a matrix, do not overlap. No span's memory is read.
bool has_overlap(std::initializer_list<const SpanList*> lists);

// Whether the two lists share a byte, whatever each does within itself.
bool intersect(const SpanList& first, const SpanList& second);

// Whether `share` is the memory of `whole` from `offset` on, byte for byte, however each is cut.
bool lies_at(const SpanList& share, const SpanList& whole, size_t offset);

}  // namespace bucketline
