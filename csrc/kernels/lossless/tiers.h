// Codes bytes of which most are small numbers, for one instruction set; see vectors.h.
//
// A tier gives every number the same few bits. The largest digit means "this much and more", and
// what remains of those numbers forms the next tier. That comes close to a Huffman code, but no
// number's place depends on the one before it, so whole vectors are coded at once.
#pragma once

#include "kernels/lossless/bitmaps.h"
#include "kernels/lossless/format.h"

namespace bucketline {
namespace {

// A tier starts with the width of its digits. With 0 all numbers are zero.
constexpr uint8_t kWidestDigit = 6;
constexpr uint8_t kWholeBytes = 8;
constexpr int kMostTiers = 5;
// What put_tiers() may write before it finds that whole bytes are shorter.
constexpr size_t kTiersScratch = (kMostTiers + 1) * (kSegmentValues + kOverrun);

// One byte of each value of a segment.
struct alignas(64) Plane {
  // The coder reads whole vectors, and must find zeros after the end.
  void end_at(size_t count) { __builtin_memset(bytes + count, 0, kOverrun); }

  uint8_t bytes[kSegmentValues + kOverrun];
};
constexpr Plane kZeroPlane{};

// Another process's bytes, after which kOverrun more may be read.
struct Source {
  // Null if there are not so many.
  const uint8_t* take(size_t bytes) {
    if (bytes > static_cast<size_t>(end - next)) return nullptr;
    next += bytes;
    return next - bytes;
  }

  const uint8_t* next;
  const uint8_t* end;
};

inline bool is_all_zero(const Plane& plane, size_t count) {
  if (load<uint64_t>(plane.bytes) != 0 && count >= 8) return false;
  Octets any{};
  for (size_t at = 0; at < count; at += kVectorBytes) any |= load<Octets>(plane.bytes + at);
  return is_zero(any);
}

// Whether more than one in `one_in` bytes pass the test, judged by a few stretches of the plane.
template <typename Test>
bool is_common(const Plane& plane, size_t count, float one_in, Test test) {
  constexpr size_t kStretch = 64;
  const size_t stride = (count / 4 / kStretch + 1) * kStretch;
  size_t seen = 0;
  size_t passed = 0;
  for (size_t start = 0; start < count; start += stride) {
    for (size_t at = start; at < start + kStretch; at += kVectorBytes) {
      passed += __builtin_popcountll(top_bits_of(test(load<Octets>(plane.bytes + at))));
    }
    seen += smaller(kStretch, count - start);
  }
  return static_cast<float>(passed) * one_in > static_cast<float>(seen);
}

constexpr uint8_t largest_digit(unsigned width) {
  return static_cast<uint8_t>((1U << width) - 1);
}

// Where the numbers thin out geometrically, one more bit pays once about 1 / (width + 0.5) of them
// would go on to the next tier.
inline uint8_t choose_width(const Plane& numbers, size_t count) {
  for (uint8_t width = 1; width <= kWidestDigit; ++width) {
    const auto goes_on = [top = largest_digit(width)](Octets each) { return each >= top; };
    if (!is_common(numbers, count, static_cast<float>(width) + 0.5F, goes_on)) return width;
  }
  return kWholeBytes;
}

inline uint8_t* put_whole_bytes(const Plane& plane, size_t count, uint8_t* to) {
  *to = kWholeBytes;
  __builtin_memcpy(to + 1, plane.bytes, count);
  return to + 1 + count;
}

// `digits` is a bitmap of `stride` bytes for each of their bits.
inline void mark_largest_digits(const uint8_t* digits, size_t width, size_t stride, Plane& bitmap) {
  for (size_t at = 0; at < stride; at += kVectorBytes) {
    auto all = load<Octets>(digits + at);
    for (size_t bit = 1; bit < width; ++bit) all &= load<Octets>(digits + bit * stride + at);
    store(bitmap.bytes + at, all);
  }
}

// Returns the end of what it wrote, which is at most 1 + `count` bytes.
inline uint8_t* put_tiers(const Plane& numbers, size_t count, uint8_t* to, int tier = 1) {
  constexpr size_t kFewestNumbers = 8;
  if (is_all_zero(numbers, count)) {
    *to = 0;
    return to + 1;
  }
  const bool is_last = tier == kMostTiers || count < kFewestNumbers;
  const uint8_t width = is_last ? kWholeBytes : choose_width(numbers, count);
  if (width == kWholeBytes) return put_whole_bytes(numbers, count, to);

  const Octets top = Octets{} + largest_digit(width);
  const size_t stride = bitmap_bytes(count);
  uint8_t* end = to;
  *end++ = width;
  Plane goes_on;
  if (width == 1) {
    // These digits are a bitmap of the numbers that go on, which may be mostly zeros in its turn.
    for (size_t at = 0; at < count; at += kVectorBytes) {
      mark(goes_on.bytes, at, load<Octets>(numbers.bytes + at) != 0);
    }
    goes_on.end_at(stride);
    end = put_tiers(goes_on, stride, end, tier + 1);
  } else {
    for (size_t bit = 0; bit < width; ++bit) {
#pragma GCC unroll 2
      for (size_t at = 0; at < count; at += kVectorBytes) {
        const auto each = load<Octets>(numbers.bytes + at);
        mark(end + bit * stride, at, bits_as<Quads>(each < top ? each : top) << (7 - bit));
      }
    }
    mark_largest_digits(end, width, stride, goes_on);
    end += width * stride;
  }

  Plane rest;
  const uint8_t* const all = numbers.bytes;
  uint8_t* const kept = rest.bytes;
  const size_t remaining = keep_marked<1>(&all, goes_on.bytes, count, &kept);
  for (size_t at = 0; at < remaining; at += kVectorBytes) {
    store(rest.bytes + at, load<Octets>(rest.bytes + at) - top);
  }
  rest.end_at(remaining);
  end = put_tiers(rest, remaining, end, tier + 1);
  return end <= to + count ? end : put_whole_bytes(numbers, count, to);
}

// The numbers, in `room` or wherever they lie already. Null if the source is malformed.
inline const uint8_t* take_tiers(Source& source, size_t count, Plane& room, int tier = 1) {
  const uint8_t* head = source.take(1);
  if (head == nullptr) return nullptr;
  const unsigned width = *head;
  if (width == 0) return kZeroPlane.bytes;
  if (width == kWholeBytes) return source.take(count);
  if (width > kWidestDigit || tier == kMostTiers || count == 0) return nullptr;

  const size_t stride = bitmap_bytes(count);
  Plane bitmap;
  bitmap.end_at(0);  // GCC cannot tell that it is always filled
  const uint8_t* digits =
      width == 1 ? take_tiers(source, stride, bitmap, tier + 1) : source.take(width * stride);
  if (digits == nullptr) return nullptr;
  const uint8_t* goes_on = width == 1 ? digits : bitmap.bytes;
  if (width > 1) mark_largest_digits(digits, width, stride, bitmap);

  Plane room_for_rest;
  const uint8_t* rest = take_tiers(source, count_marks(goes_on, count), room_for_rest, tier + 1);
  if (rest == nullptr) return nullptr;
  uint8_t* const numbers = room.bytes;
  if (rest == kZeroPlane.bytes) {
    __builtin_memset(numbers, 0, count + kOverrun);
  } else {
    restore_marked<1>(&rest, goes_on, count, &numbers);
  }
  for (size_t bit = 0; bit < width; ++bit, digits += stride) {
    const auto value = static_cast<uint8_t>(1U << bit);
    const Octets weight = Octets{} + value;
#pragma GCC unroll 4
    for (size_t at = 0; at < count; at += kVectorBytes) {
      store(room.bytes + at,
            load<Octets>(room.bytes + at) + (spread_bits(digits + at / 8) & weight));
    }
  }
  return room.bytes;
}

}  // namespace
}  // namespace bucketline
