#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace bucketline {

struct Dimension {
  size_t size = 1;
  size_t stride = 0;  // in bytes
};

// The memory of one tensor. Its bytes are numbered in the tensor's logical order, whatever the
// layout, so that ranks with different layouts still pair the same elements.
struct Span {
  std::byte* data = nullptr;
  size_t bytes = 0;
  size_t run = 0;               // bytes that lie together
  std::vector<Dimension> dims;  // where the runs lie, innermost first; none if there is one run

  static Span contiguous(void* data, size_t bytes) {
    return {static_cast<std::byte*>(data), bytes, bytes, {}};
  }
  // Sizes and strides count elements, outermost first.
  static Span strided(void* data, size_t element_bytes, std::span<const int64_t> sizes,
                      std::span<const int64_t> strides);

  bool is_contiguous() const { return dims.empty(); }
  size_t extent() const;

  // Calls visit(address, length) for the runs that hold logical bytes [offset, offset + length).
  template <typename Visit>
  void for_each_run(size_t offset, size_t length, Visit visit) const {
    const Dimension inner = dims.empty() ? Dimension{} : dims.front();
    size_t index = offset / run;
    size_t skip = offset % run;
    while (length > 0) {
      std::byte* address = address_of_run(index);
      for (size_t left = inner.size - index % inner.size; left > 0 && length > 0; --left, ++index) {
        const size_t part = run - skip < length ? run - skip : length;
        visit(address + skip, part);
        address += inner.stride;
        length -= part;
        skip = 0;
      }
    }
  }

  void gather(size_t offset, size_t length, std::byte* to) const;
  void scatter(size_t offset, size_t length, const std::byte* from) const;

 private:
  std::byte* address_of_run(size_t index) const;
};

// A fused buffer: spans read as one vector, without a copy. Empty spans are left out.
class SpanList {
 public:
  struct Position {
    const Span* span;
    size_t offset;
  };

  SpanList() = default;
  SpanList(void* data, size_t bytes) { append(Span::contiguous(data, bytes)); }

  void append(Span span);
  void clear() {
    spans_.clear();
    ends_.clear();
  }

  size_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }
  const std::vector<Span>& spans() const { return spans_; }

  // Where the byte at `offset`, which is below bytes(), lies.
  Position find(size_t offset) const {
    return spans_.size() == 1 ? Position{spans_.data(), offset} : search(offset);
  }
  // The address of a range that lies together in one span, else null.
  std::byte* address_of(size_t offset, size_t length) const {
    if (length == 0) return nullptr;
    const auto [span, inside] = find(offset);
    return span->is_contiguous() && inside + length <= span->bytes ? span->data + inside : nullptr;
  }

  void gather(size_t offset, size_t length, std::byte* to) const;
  void scatter(size_t offset, size_t length, const std::byte* from) const;

 private:
  Position search(size_t offset) const;

  std::vector<Span> spans_;
  std::vector<size_t> ends_;
};

}  // namespace bucketline
