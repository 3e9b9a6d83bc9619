// Packs and unpacks whole messages, for one instruction set; see vectors.h.
#pragma once

#include "kernels/lossless/planes.h"
#include "kernels/lossless/quotients.h"

namespace bucketline {
namespace {

constexpr size_t kLargestSegment = kSegmentValues * sizeof(double);
// Room for a segment that turns out not to shrink.
constexpr size_t kSegmentScratch = kSegmentValues / 8 + kTiersScratch;

// A packed segment is a byte that says whether it holds sums, its whole rows as planes, and then
// the remaining bytes as they are.
template <size_t kBytes>
uint8_t* put_floats(const uint8_t* from, size_t bytes, uint32_t divisor, uint8_t* to) {
  const size_t count = bytes / kBytes / kRowValues * kRowValues;
  alignas(64) uint8_t sums[kSegmentValues * kBytes];
  bool holds_sums = false;
  if constexpr (kBytes > 2) {
    using Division = QuotientsOf<kBytes>;
    const auto real = static_cast<float>(divisor);
    holds_sums = divisor > 1 && Division::would_shrink(from, smaller(count, kRowValues), real) &&
                 Division::to_sums(from, count, real, sums);
  }
  *to = holds_sums ? 1 : 0;
  to = put_planes<kBytes>(holds_sums ? sums : from, count, to + 1);
  __builtin_memcpy(to, from + count * kBytes, bytes - count * kBytes);
  return to + (bytes - count * kBytes);
}

template <size_t kBytes>
bool take_floats(Source source, uint32_t divisor, uint8_t* to, size_t bytes) {
  const size_t count = bytes / kBytes / kRowValues * kRowValues;
  const uint8_t* holds_sums = source.take(1);
  if (holds_sums == nullptr || *holds_sums > (kBytes > 2 && divisor > 1 ? 1 : 0)) return false;
  if (!take_planes<kBytes>(source, count, to)) return false;
  if constexpr (kBytes > 2) {
    if (*holds_sums != 0) QuotientsOf<kBytes>::from_sums(to, count, static_cast<float>(divisor));
  }
  const uint8_t* rest = source.take(bytes - count * kBytes);
  if (rest == nullptr || source.next != source.end) return false;
  __builtin_memcpy(to + count * kBytes, rest, bytes - count * kBytes);
  return true;
}

// Returns the packed bytes, or 0 if they are no fewer or need more than `room`.
inline size_t pack_segment(Packing packing, const uint8_t* from, size_t bytes, uint8_t* to,
                           size_t room) {
  if (packing.float_bytes == 0 || bytes == 0) return 0;
  uint8_t spare[kLargestSegment + kSegmentScratch];
  uint8_t* start = room >= bytes + kSegmentScratch ? to : spare;
  const auto put = packing.float_bytes == 2   ? put_floats<2>
                   : packing.float_bytes == 4 ? put_floats<4>
                                              : put_floats<8>;
  const auto packed = static_cast<size_t>(put(from, bytes, packing.divisor, start) - start);
  if (packed >= bytes || packed > room) return 0;
  if (start == spare) __builtin_memcpy(to, spare, packed);
  return packed;
}

// `after` is how many bytes of the message follow the segment.
inline bool unpack_segment(Packing packing, const uint8_t* from, size_t packed, size_t after,
                           uint8_t* to, size_t bytes) {
  if (packing.float_bytes == 0 || packed >= bytes) return false;
  uint8_t padded[kLargestSegment + kOverrun];
  if (after < kOverrun) {
    __builtin_memcpy(padded, from, packed);
    __builtin_memset(padded + packed, 0, kOverrun);
    from = padded;
  }
  const auto take = packing.float_bytes == 2   ? take_floats<2>
                    : packing.float_bytes == 4 ? take_floats<4>
                                               : take_floats<8>;
  return take({from, from + packed}, packing.divisor, to, bytes);
}

constexpr size_t lines_in_segment(Packing packing) {
  return (packing.float_bytes == 0 ? kLargestSegment : kSegmentValues * packing.float_bytes) /
         kLineBytes;
}

// The short line at a message's end never counts as zero.
inline bool is_zero_line(const uint8_t* line, const uint8_t* end) {
  if (static_cast<size_t>(end - line) < kLineBytes || load<uint64_t>(line) != 0) return false;
  Quads any{};
  for (size_t at = 0; at < kLineBytes; at += kVectorBytes) any |= load<Quads>(line + at);
  return is_zero(any);
}

inline size_t pack(Packing packing, const std::byte* data, size_t bytes, std::byte* packed) {
  const auto* from = reinterpret_cast<const uint8_t*>(data);
  const uint8_t* const end = from + bytes;
  auto* to = reinterpret_cast<uint8_t*>(packed);
  size_t written = sizeof packing;
  if (written >= bytes) return 0;
  store(to, packing);
  while (from != end) {
    Record record;
    for (; record.zero_lines < UINT16_MAX && is_zero_line(from, end); from += kLineBytes) {
      ++record.zero_lines;
    }
    size_t length = 0;
    while (record.segment_lines < lines_in_segment(packing) && from + length != end &&
           !is_zero_line(from + length, end)) {
      ++record.segment_lines;
      length = smaller(length + kLineBytes, end - from);
    }

    const size_t start = written + sizeof record;
    if (start >= bytes) return 0;
    const size_t room = bytes - 1 - start;
    const size_t shrunk = pack_segment(packing, from, length, to + start, room);
    if (shrunk == 0 && length > room) return 0;
    if (shrunk == 0) __builtin_memcpy(to + start, from, length);
    record.packed_bytes = static_cast<uint16_t>(shrunk);
    store(to + written, record);
    written = start + (shrunk == 0 ? length : shrunk);
    from += length;
  }
  return written;
}

inline bool unpack(const std::byte* packed, size_t packed_bytes, std::byte* data, size_t bytes) {
  const auto* from = reinterpret_cast<const uint8_t*>(packed);
  Source source{from, from + packed_bytes};
  auto* to = reinterpret_cast<uint8_t*>(data);
  if (source.take(sizeof(Packing)) == nullptr) return false;
  const auto packing = load<Packing>(from);
  const uint32_t width = packing.float_bytes;
  if (width != 0 && width != 2 && width != 4 && width != 8) return false;
  for (size_t left = bytes; left != 0;) {
    const uint8_t* head = source.take(sizeof(Record));
    if (head == nullptr) return false;
    const auto record = load<Record>(head);
    const size_t zeros = record.zero_lines * kLineBytes;
    const size_t claimed = record.segment_lines * kLineBytes;
    if (zeros > left || zeros + claimed >= left + kLineBytes || zeros + claimed == 0 ||
        record.segment_lines > lines_in_segment(packing)) {
      return false;
    }
    __builtin_memset(to, 0, zeros);
    to += zeros;
    left -= zeros;

    const size_t length = smaller(claimed, left);
    const uint8_t* segment = source.take(record.packed_bytes == 0 ? length : record.packed_bytes);
    if (segment == nullptr) return false;
    if (record.packed_bytes == 0) {
      __builtin_memcpy(to, segment, length);
    } else if (!unpack_segment(packing, segment, record.packed_bytes, source.end - source.next, to,
                               length)) {
      return false;
    }
    to += length;
    left -= length;
  }
  return source.next == source.end;
}

}  // namespace
}  // namespace bucketline
