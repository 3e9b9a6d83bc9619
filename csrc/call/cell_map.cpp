#include "call/cell_map.h"

namespace bucketline {

CellMap::CellMap(const SpanList& tensors, DType dtype, Compression compression) {
  const size_t alignment = has_scales(compression) ? kCellElements : 1;
  size_t end = 0;
  tensors_.reserve(tensors.spans().size());
  for (const Span& tensor : tensors.spans()) {
    const size_t begin = round_up(end, alignment);
    end = begin + tensor.bytes / size_of(dtype);
    tensors_.push_back({begin, end});
  }
  cells_ = divide_up(end, kCellElements);
}

size_t CellMap::elements_before(size_t cell) const {
  size_t elements = 0;
  for_each_run_of_cells(0, cell, [&](const Run& run) { elements += run.count; });
  return elements;
}

}  // namespace bucketline
