// Packs a segment of floats as planes of bytes, for one instruction set; see vectors.h.
//
// The top plane holds the 8 bits below the sign, which are the exponent or stand for it. The next
// holds the sign and 7 more bits, and the others the rest of the mantissa.
#pragma once

#include "kernels/lossless/tiers.h"

namespace bucketline {
namespace {

// Values become planes in rows of this many, in an order that no vector width changes.
constexpr size_t kRowValues = 64;
// So many exponents are coded by their distance from one mean.
constexpr size_t kNeighbours = 256;
// Opens a plane of mantissa bytes that were mirrored, to make small numbers of short ones.
constexpr uint8_t kMirrored = 9;

// Afterwards vector i holds byte i of every value. Doing it twice undoes it.
template <size_t kBytes>
[[gnu::always_inline]] inline void transpose(Quads (&vectors)[kBytes]) {
#pragma GCC unroll 3
  for (size_t gap = 1; gap < kBytes; gap *= 2) {
    const uint64_t lower = ~uint64_t{0} / ((uint64_t{1} << 8 * gap) + 1);
#pragma GCC unroll 8
    for (size_t i = 0; i < kBytes; ++i) {
      if ((i & gap) != 0) continue;
      const Quads difference = (vectors[i] >> 8 * gap ^ vectors[i + gap]) & lower;
      vectors[i + gap] ^= difference;
      vectors[i] ^= difference << 8 * gap;
    }
  }
}

// Where the values of vector i lie, for the bytes at `at` in the planes.
template <size_t kBytes>
constexpr size_t offset_of(size_t at, size_t i) {
  return at / kRowValues * kRowValues * kBytes + i * kRowValues + at % kRowValues;
}

// Asks for the same part of the next segment, which then arrives while this one is being coded.
template <size_t kBytes, int kToWrite>
[[gnu::always_inline]] inline void prefetch_next(const uint8_t* values, size_t at) {
  const auto next = reinterpret_cast<uintptr_t>(values) + (kSegmentValues + at) * kBytes;
  for (size_t line = 0; line < kVectorBytes * kBytes; line += 64) {
    // It may lie past the end, where a pointer must not. NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(next + line), kToWrite, 2);
  }
}

constexpr uint64_t kTopBits = 0x80 * kEveryByte;

// Returns a bit for each plane that is not all zero.
template <size_t kBytes>
[[gnu::noinline]] unsigned split(const uint8_t* values, size_t count, Plane* planes,
                                 uint8_t* nonzero) {
  Quads seen[kBytes] = {};
  for (size_t at = 0; at < count; at += kVectorBytes) {
    Quads bytes[kBytes];
    for (size_t i = 0; i < kBytes; ++i) bytes[i] = load<Quads>(values + offset_of<kBytes>(at, i));
    prefetch_next<kBytes, 0>(values, at);
    transpose(bytes);
    const Quads first = bytes[kBytes - 1];
    const Quads second = bytes[kBytes - 2];
    bytes[kBytes - 1] = (first << 1U & ~kEveryByte) | (second >> 7U & kEveryByte);
    bytes[kBytes - 2] = (first & kTopBits) | (second & ~kTopBits);
    Quads any{};
    for (size_t i = 0; i < kBytes; ++i) {
      store(planes[i].bytes + at, bytes[i]);
      any |= bytes[i];
      seen[i] |= bytes[i];
    }
    mark(nonzero, at, bits_as<Octets>(any) != 0);
  }
  unsigned used = 0;
  for (size_t i = 0; i < kBytes; ++i) used |= is_zero(seen[i]) ? 0 : 1U << i;
  return used;
}

template <size_t kBytes>
[[gnu::noinline]] void join(const uint8_t* const (&shared)[kBytes], size_t count, uint8_t* values) {
  // A copy, which the compiler can keep in registers across the stores.
  const uint8_t* planes[kBytes];
  for (size_t i = 0; i < kBytes; ++i) planes[i] = shared[i];
  for (size_t at = 0; at < count; at += kVectorBytes) {
    Quads bytes[kBytes];
    for (size_t i = 0; i < kBytes; ++i) bytes[i] = load<Quads>(planes[i] + at);
    prefetch_next<kBytes, 1>(values, at);
    const Quads exponents = bytes[kBytes - 1];
    const Quads signs = bytes[kBytes - 2];
    bytes[kBytes - 1] = (signs & kTopBits) | (exponents >> 1U & ~kTopBits);
    bytes[kBytes - 2] = (exponents << 7U & kTopBits) | (signs & ~kTopBits);
    transpose(bytes);
    for (size_t i = 0; i < kBytes; ++i) store(values + offset_of<kBytes>(at, i), bytes[i]);
  }
}

// Of those that are not zero, since a zero lies far from all the others.
inline uint8_t mean_exponent(const uint8_t* exponents, size_t count) {
  constexpr uint64_t kEveryOtherByte = 0x00ff00ff00ff00ff;
  Quads sums{};
  unsigned terms = 0;
  for (size_t at = 0; at < count; at += kVectorBytes) {
    const auto each = load<Quads>(exponents + at);
    sums += (each & kEveryOtherByte) + (each >> 8U & kEveryOtherByte);
    terms += __builtin_popcountll(top_bits_of(bits_as<Octets>(each) != 0));
  }
  uint64_t four_sums = 0;
  for (size_t i = 0; i < kVectorBytes / 8; ++i) four_sums += sums[i];
  const auto sum = static_cast<unsigned>(four_sums * 0x0001000100010001 >> 48U);
  return terms == 0 ? 0 : static_cast<uint8_t>((sum + terms * 3 / 4) / terms);
}

// Distances from the mean are numbered 0, -1, +1, -2 and so on.
inline uint8_t* put_exponents(Plane& plane, size_t count, uint8_t* to) {
  uint8_t* means = to;
  for (size_t start = 0; start < count; start += kNeighbours) {
    *to++ = mean_exponent(plane.bytes + start, smaller(kNeighbours, count - start));
  }
  for (size_t start = 0; start < count; start += kNeighbours) {
    const Octets mean = Octets{} + *means++;
    for (size_t at = start; at < start + kNeighbours; at += kVectorBytes) {
      const Octets distance = load<Octets>(plane.bytes + at) - mean;
      const auto is_below = bits_as<Octets>(bits_as<SignedOctets>(distance) < 0);
      store(plane.bytes + at, (distance + distance) ^ is_below);
    }
  }
  plane.end_at(count);
  return put_tiers(plane, count, to);
}

inline const uint8_t* take_exponents(Source& source, size_t count, Plane& room) {
  const uint8_t* means = source.take((count + kNeighbours - 1) / kNeighbours);
  const uint8_t* numbers = means == nullptr ? nullptr : take_tiers(source, count, room);
  if (numbers == nullptr) return nullptr;
  for (size_t start = 0; start < count; start += kNeighbours) {
    const Octets mean = Octets{} + *means++;
    const size_t end = smaller(start + kNeighbours, count);
    for (size_t at = start; at < end; at += kVectorBytes) {
      const auto number = load<Octets>(numbers + at);
      const auto half = bits_as<Octets>(bits_as<Quads>(number) >> 1U & ~kTopBits);
      store(room.bytes + at, mean + (half ^ (Octets{} - (number & 1))));
    }
  }
  return room.bytes;
}

inline void mirror(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t at = 0; at < count; at += kVectorBytes) {
    auto bits = load<Quads>(from + at);
    bits = (bits >> 4U & 0x0f * kEveryByte) | (bits & 0x0f * kEveryByte) << 4U;
    bits = (bits >> 2U & 0x33 * kEveryByte) | (bits & 0x33 * kEveryByte) << 2U;
    store(to + at, (bits >> 1U & 0x55 * kEveryByte) | (bits & 0x55 * kEveryByte) << 1U);
  }
}

inline uint8_t* put_mantissas(Plane& plane, size_t count, uint8_t* to) {
  if (is_common(plane, count, 2, [](Octets each) { return (each & 3) != 0; })) {
    return put_whole_bytes(plane, count, to);
  }
  mirror(plane.bytes, count, plane.bytes);
  *to = kMirrored;
  return put_tiers(plane, count, to + 1);
}

inline const uint8_t* take_mantissas(Source& source, size_t count, Plane& room) {
  const uint8_t* head = source.take(1);
  if (head == nullptr) return nullptr;
  if (*head == kWholeBytes) return source.take(count);
  const uint8_t* numbers = *head == kMirrored ? take_tiers(source, count, room) : nullptr;
  if (numbers == nullptr) return nullptr;
  mirror(numbers, count, room.bytes);
  return room.bytes;
}

inline void invert_bitmap(const uint8_t* from, size_t count, Plane& to) {
  for (size_t at = 0; at < count / 8; at += kVectorBytes) {
    store(to.bytes + at, ~load<Octets>(from + at));
  }
  to.end_at(count / 8);
}

// `count` is a multiple of kRowValues. First comes a bit for each plane that follows, then the
// bitmap of the zeros that the planes leave out, and then the planes from the lowest.
template <size_t kBytes>
uint8_t* put_planes(const uint8_t* values, size_t count, uint8_t* to) {
  // A zero among the others costs about as many bits as this.
  constexpr size_t kBitsOfZero = 16 + 4 * kBytes;
  Plane planes[kBytes];
  Plane nonzero;
  const unsigned used = split<kBytes>(values, count, planes, nonzero.bytes);
  *to++ = static_cast<uint8_t>(used);

  size_t kept = count_marks(nonzero.bytes, count);
  if ((count - kept) * kBitsOfZero * 4 < count) kept = count;
  Plane zeros;
  if (kept < count) invert_bitmap(nonzero.bytes, count, zeros);
  to = put_tiers(kept < count ? zeros : kZeroPlane, kept < count ? count / 8 : 0, to);

  uint8_t* with_zeros[kBytes];
  size_t arrays = 0;
  for (size_t i = 0; i < kBytes && kept < count; ++i) {
    if ((used >> i & 1U) != 0) with_zeros[arrays++] = planes[i].bytes;
  }
  in_batches(arrays, [&]<size_t kArrays>(size_t first) {
    keep_marked<kArrays>(with_zeros + first, nonzero.bytes, count, with_zeros + first);
  });

  for (size_t i = 0; i < kBytes; ++i) {
    if ((used >> i & 1U) == 0) continue;
    planes[i].end_at(kept);
    to = (i == kBytes - 1 ? put_exponents : put_mantissas)(planes[i], kept, to);
  }
  return to;
}

// False if the source is malformed.
template <size_t kBytes>
bool take_planes(Source& source, size_t count, uint8_t* values) {
  const uint8_t* used = source.take(1);
  if (used == nullptr || *used >> kBytes != 0) return false;
  Plane nonzero;
  const uint8_t* zeros = take_tiers(source, count / 8, nonzero);
  if (zeros == nullptr) return false;
  const size_t kept = zeros == kZeroPlane.bytes ? count : count - count_marks(zeros, count);
  if (kept < count) invert_bitmap(zeros, count, nonzero);

  Plane rooms[kBytes];
  Plane restored[kBytes];
  const uint8_t* planes[kBytes];
  const uint8_t* without_zeros[kBytes];
  uint8_t* with_zeros[kBytes];
  size_t arrays = 0;
  for (size_t i = 0; i < kBytes; ++i) {
    planes[i] = kZeroPlane.bytes;
    if ((*used >> i & 1U) == 0) continue;
    planes[i] = (i == kBytes - 1 ? take_exponents : take_mantissas)(source, kept, rooms[i]);
    if (planes[i] == nullptr) return false;
    if (kept == count) continue;
    without_zeros[arrays] = planes[i];
    planes[i] = with_zeros[arrays++] = restored[i].bytes;
  }
  in_batches(arrays, [&]<size_t kArrays>(size_t first) {
    restore_marked<kArrays>(without_zeros + first, nonzero.bytes, count, with_zeros + first);
  });
  join(planes, count, values);
  return true;
}

}  // namespace
}  // namespace bucketline
