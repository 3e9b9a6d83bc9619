#include "call/overlap.h"

#include <algorithm>
#include <numeric>

namespace bucketline {
namespace {

// A span's bounds. Spans of one non-zero party may overlap each other and themselves.
struct Bounds {
  uintptr_t begin;
  uintptr_t end;
  const Span* span;
  int party;
};

void add_bounds(const SpanList& list, int party, std::vector<Bounds>& all) {
  for (const Span& span : list.spans()) {
    const auto begin = reinterpret_cast<uintptr_t>(span.data);
    all.push_back({begin, begin + span.extent(), &span, party});
  }
}

// True of every view made by slicing and permuting: each dimension steps over the smaller ones.
bool is_nested(const Span& span) {
  std::vector<Dimension> dims = span.dims;
  std::ranges::sort(dims, {}, &Dimension::stride);
  size_t extent = span.run;
  for (const Dimension& dim : dims) {
    if (dim.stride < extent) return false;
    extent += (dim.size - 1) * dim.stride;
  }
  return true;
}

// The exact answer for spans whose bounds meet: marks their memory, a bit for each common unit.
bool collide_in_bitmap(std::span<Bounds> cluster, uintptr_t end) {
  const uintptr_t begin = cluster.front().begin;
  size_t unit = cluster.front().span->run;
  for (const Bounds& bounds : cluster) {
    unit = std::gcd(std::gcd(unit, bounds.begin - begin), bounds.span->run);
    for (const Dimension& dim : bounds.span->dims) unit = std::gcd(unit, dim.stride);
  }
  std::vector<bool> marked((end - begin) / unit);
  std::ranges::sort(cluster, {}, &Bounds::party);
  bool collided = false;
  for (const Bounds& bounds : cluster) {
    const bool marks = bounds.party != 2;
    const bool checks = bounds.party != 1;
    bounds.span->for_each_run(0, bounds.span->bytes, [&](const std::byte* address, size_t length) {
      const size_t first = (reinterpret_cast<uintptr_t>(address) - begin) / unit;
      for (size_t i = first; i < first + length / unit && !collided; ++i) {
        collided = checks && marked[i];
        if (marks) marked[i] = true;
      }
    });
  }
  return collided;
}

bool collide(std::vector<Bounds> all) {
  std::ranges::sort(all, {}, &Bounds::begin);
  for (size_t first = 0, last = 0; first < all.size(); first = last) {
    uintptr_t end = all[first].end;
    for (last = first + 1; last < all.size() && all[last].begin < end; ++last) {
      end = std::max(end, all[last].end);
    }
    const bool alone = last == first + 1;
    if (alone && (all[first].party != 0 || is_nested(*all[first].span))) continue;
    if (collide_in_bitmap(std::span(all).subspan(first, last - first), end)) return true;
  }
  return false;
}

const std::byte* address_at(const SpanList& list, size_t offset) {
  const auto [span, inside] = list.find(offset);
  const std::byte* found = nullptr;
  span->for_each_run(inside, 1, [&](const std::byte* address, size_t) { found = address; });
  return found;
}

}  // namespace

bool has_overlap(std::initializer_list<const SpanList*> lists) {
  const std::vector<Span>& first = (*lists.begin())->spans();
  if (lists.size() == 1 && first.size() == 1 && first.front().is_contiguous()) return false;
  std::vector<Bounds> all;
  for (const SpanList* list : lists) add_bounds(*list, 0, all);
  return collide(std::move(all));
}

bool intersect(const SpanList& first, const SpanList& second) {
  std::vector<Bounds> all;
  add_bounds(first, 1, all);
  add_bounds(second, 2, all);
  return collide(std::move(all));
}

bool lies_at(const SpanList& share, const SpanList& whole, size_t offset) {
  if (share.bytes() == 0 || address_at(share, 0) != address_at(whole, offset)) return false;
  bool is_same = true;
  const auto compare = [&](const std::byte* address, size_t length) {
    while (length > 0 && is_same) {
      const auto [span, inside] = whole.find(offset);
      const size_t part = std::min(length, span->bytes - inside);
      span->for_each_run(inside, part, [&](const std::byte* other, size_t bytes) {
        is_same &= other == address;
        address += bytes;
      });
      offset += part;
      length -= part;
    }
  };
  for (const Span& span : share.spans()) span.for_each_run(0, span.bytes, compare);
  return is_same;
}

}  // namespace bucketline
