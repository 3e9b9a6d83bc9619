#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "call/call.h"
#include "call/codec_format.h"

namespace bucketline {

// Where a call's tensors lie in its vector, on the host and on a GPU alike. Under a codec with
// scales each tensor starts a new cell, so the vector has padding. Otherwise there are no gaps.
class CellMap {
 public:
  // The part of one tensor that lies in a range of the vector. All but `tensor` count elements.
  struct Run {
    size_t tensor;    // its index among the spans
    size_t offset;    // from the start of the tensor
    size_t position;  // from the start of the range
    size_t count;
  };

  CellMap() = default;
  CellMap(const SpanList& tensors, DType dtype, Compression compression);
  // Of its output, and so of its residual too.
  explicit CellMap(const Call& call) : CellMap(call.output, call.dtype, call.request.compression) {}

  // The call's shares, in cells.
  Shares shares(size_t chunks) const { return {cells_, divide_up(cells_, chunks)}; }
  // How many of the call's elements lie before this cell.
  size_t elements_before(size_t cell) const;

  template <typename Visit>
  void for_each_run_of_cells(size_t first_cell, size_t cells, Visit visit) const {
    for_each_run(first_cell * kCellElements, cells * kCellElements, visit);
  }

  // Of `count` elements of the vector, padding included.
  template <typename Visit>
  void for_each_run(size_t first, size_t count, Visit visit) const {
    const size_t last = first + count;
    auto tensor = std::ranges::upper_bound(tensors_, first, {}, &Range::end);
    for (; tensor != tensors_.end() && std::max(tensor->begin, first) < last; ++tensor) {
      const size_t begin = std::max(tensor->begin, first);
      visit(Run{static_cast<size_t>(tensor - tensors_.begin()), begin - tensor->begin,
                begin - first, std::min(tensor->end, last) - begin});
    }
  }

 private:
  // In elements from the start of the first cell, padding included.
  struct Range {
    size_t begin;
    size_t end;
  };

  std::vector<Range> tensors_;
  size_t cells_ = 0;
};

}  // namespace bucketline
