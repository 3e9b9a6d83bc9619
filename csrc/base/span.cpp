#include "base/span.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace bucketline {
namespace {

// Runs are often single elements, and a copy of known size needs no call.
void copy_run(std::byte* to, const std::byte* from, size_t length) {
  switch (length) {
    case 2:
      std::memcpy(to, from, 2);
      break;
    case 4:
      std::memcpy(to, from, 4);
      break;
    case 8:
      std::memcpy(to, from, 8);
      break;
    default:
      std::memcpy(to, from, length);
  }
}

// Calls visit(where it starts, its offset in the range, bytes) for each span's piece of a range.
template <typename Visit>
void for_each_run(const SpanList& list, size_t offset, size_t length, Visit visit) {
  for (size_t at = 0; at < length;) {
    const SpanList::Position place = list.find(offset + at);
    const size_t bytes = std::min(length - at, place.span->bytes - place.offset);
    visit(place, at, bytes);
    at += bytes;
  }
}

}  // namespace

Span Span::strided(void* data, size_t element_bytes, std::span<const int64_t> sizes,
                   std::span<const int64_t> strides) {
  Span span = contiguous(data, element_bytes);
  for (size_t i = sizes.size(); i-- > 0;) {
    const auto size = static_cast<size_t>(sizes[i]);
    const size_t stride = static_cast<size_t>(strides[i]) * element_bytes;
    if (size == 0) return contiguous(data, 0);
    if (size == 1) continue;
    span.bytes *= size;
    if (span.dims.empty() && stride == span.run) {
      span.run *= size;
    } else if (!span.dims.empty() && stride == span.dims.back().size * span.dims.back().stride) {
      span.dims.back().size *= size;
    } else {
      span.dims.push_back({size, stride});
    }
  }
  return span;
}

size_t Span::extent() const {
  size_t extent = run;
  for (const Dimension& dim : dims) extent += (dim.size - 1) * dim.stride;
  return extent;
}

std::byte* Span::address_of_run(size_t index) const {
  std::byte* address = data;
  for (const Dimension& dim : dims) {
    address += index % dim.size * dim.stride;
    index /= dim.size;
  }
  return address;
}

void Span::gather(size_t offset, size_t length, std::byte* to) const {
  for_each_run(offset, length, [&to](const std::byte* address, size_t part) {
    copy_run(to, address, part);
    to += part;
  });
}

void Span::scatter(size_t offset, size_t length, const std::byte* from) const {
  for_each_run(offset, length, [&from](std::byte* address, size_t part) {
    copy_run(address, from, part);
    from += part;
  });
}

void SpanList::append(Span span) {
  if (span.bytes == 0) return;
  ends_.push_back(bytes() + span.bytes);
  spans_.push_back(std::move(span));
}

void SpanList::gather(size_t offset, size_t length, std::byte* to) const {
  for_each_run(*this, offset, length, [to](Position place, size_t at, size_t bytes) {
    place.span->gather(place.offset, bytes, to + at);
  });
}

void SpanList::scatter(size_t offset, size_t length, const std::byte* from) const {
  for_each_run(*this, offset, length, [from](Position place, size_t at, size_t bytes) {
    place.span->scatter(place.offset, bytes, from + at);
  });
}

SpanList::Position SpanList::search(size_t offset) const {
  const auto index = static_cast<size_t>(std::ranges::upper_bound(ends_, offset) - ends_.begin());
  return {&spans_[index], offset - (index == 0 ? 0 : ends_[index - 1])};
}

}  // namespace bucketline
