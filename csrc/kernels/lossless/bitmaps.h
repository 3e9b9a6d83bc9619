// Between bytes and bitmaps, for one instruction set; see vectors.h. Bit i of a bitmap stands for
// byte i. Everything here works in whole vectors, and so reads and writes up to kOverrun too far.
#pragma once

#include "kernels/vectors.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace bucketline {
namespace {

constexpr size_t kOverrun = 64;

using Octets = Vector<uint8_t>;
using SignedOctets = Vector<int8_t>;
using Quads = Vector<uint64_t>;

constexpr uint64_t kEveryByte = 0x0101010101010101;
constexpr uint64_t kBitOfEachByte = 0x8040201008040201;

constexpr size_t bitmap_bytes(size_t count) {
  return (count + 7) / 8;
}

constexpr size_t smaller(size_t one, size_t other) {
  return one < other ? one : other;
}

// top_bits() gathers the highest bit of each byte. spread_bits() gives 0xff for each bit set.
#if defined(__AVX512BW__)
inline uint64_t top_bits(Octets bytes) {
  return _mm512_movepi8_mask(bits_as<__m512i>(bytes));
}
inline Octets spread_bits(const uint8_t* bitmap) {
  return bits_as<Octets>(_mm512_movm_epi8(load<uint64_t>(bitmap)));
}
#elif defined(__AVX2__) && BUCKETLINE_VECTOR_BYTES == 32
inline uint64_t top_bits(Octets bytes) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(bits_as<__m256i>(bytes)));
}
inline Octets spread_bits(const uint8_t* bitmap) {
  const auto sources = bits_as<__m256i>(Quads{0, 1, 2, 3} * kEveryByte);
  const __m256i copies = _mm256_shuffle_epi8(_mm256_set1_epi32(load<int32_t>(bitmap)), sources);
  const auto bits = bits_as<Octets>(Quads{} + kBitOfEachByte);
  return bits_as<Octets>((bits_as<Octets>(copies) & bits) == bits);
}
#elif defined(__aarch64__) && BUCKETLINE_VECTOR_BYTES == 16
inline uint64_t top_bits(Octets bytes) {
  const auto bits = bits_as<uint8x16_t>(Quads{} + kBitOfEachByte);
  uint8x16_t sums = vandq_u8(vcltzq_s8(bits_as<int8x16_t>(bytes)), bits);
  for (int round = 0; round < 3; ++round) sums = vpaddq_u8(sums, sums);
  return vgetq_lane_u16(vreinterpretq_u16_u8(sums), 0);
}
inline Octets spread_bits(const uint8_t* bitmap) {
  const uint8x16_t copies = vcombine_u8(vld1_dup_u8(bitmap), vld1_dup_u8(bitmap + 1));
  return bits_as<Octets>(vtstq_u8(copies, bits_as<uint8x16_t>(Quads{} + kBitOfEachByte)));
}
#else
inline uint64_t top_bits(Octets bytes) {
  const Quads tops = bits_as<Quads>(bytes) >> 7U & kEveryByte;
  uint64_t bits = 0;
  for (size_t i = 0; i < kVectorBytes / 8; ++i)
    bits |= tops[i] * 0x0102040810204080 >> 56U << 8 * i;
  return bits;
}
inline Octets spread_bits(const uint8_t* bitmap) {
  Quads copies{};
  for (size_t i = 0; i < kVectorBytes / 8; ++i) copies[i] = bitmap[i] * kEveryByte;
  return bits_as<Octets>(bits_as<Octets>(copies & kBitOfEachByte) != 0);
}
#endif

template <typename Lanes>
uint64_t top_bits_of(Lanes lanes) {
  return top_bits(bits_as<Octets>(lanes));
}

template <typename Lanes>
bool is_zero(Lanes lanes) {
  return top_bits_of(bits_as<Octets>(lanes) != 0) == 0;
}

// Sets the bits of the vector that starts with byte `at`.
template <typename Lanes>
void mark(uint8_t* bitmap, size_t at, Lanes lanes) {
  const uint64_t bits = top_bits_of(lanes);
  __builtin_memcpy(bitmap + at / 8, &bits, kVectorBytes / 8);
}

inline size_t count_marks(const uint8_t* bitmap, size_t count) {
  const size_t bytes = bitmap_bytes(count);
  size_t marks = 0;
  size_t at = 0;
  for (; at + 8 <= bytes; at += 8) marks += __builtin_popcountll(load<uint64_t>(bitmap + at));
  const uint64_t inside = (uint64_t{1} << 8 * (bytes - at)) - 1;
  return marks + __builtin_popcountll(load<uint64_t>(bitmap + at) & inside);
}

// For each byte of a bitmap, where its eight bytes come from. kNowhere gives a zero.
struct Shuffles {
  static constexpr uint8_t kNowhere = 0x80;

  constexpr Shuffles() {
    for (unsigned bits = 0; bits < 256; ++bits) {
      for (uint8_t place = 0; place < 8; ++place) {
        gathering[bits][place] = scattering[bits][place] = kNowhere;
        if ((bits >> place & 1U) == 0) continue;
        gathering[bits][marks[bits]] = place;
        scattering[bits][place] = static_cast<uint8_t>(marks[bits]++);
      }
    }
  }

  uint8_t gathering[256][8]{};
  uint8_t scattering[256][8]{};
  size_t marks[256]{};
};
constexpr Shuffles kShuffles;

inline void shuffle_eight(const uint8_t* from, const uint8_t* sources, uint8_t* to) {
#if defined(__SSSE3__)
  _mm_storeu_si64(to, _mm_shuffle_epi8(_mm_loadu_si64(from), _mm_loadu_si64(sources)));
#elif defined(__aarch64__)
  vst1_u8(to, vtbl1_u8(vld1_u8(from), vld1_u8(sources)));
#else
  const auto bytes = load<uint64_t>(from);
  uint64_t shuffled = 0;
  for (unsigned i = 0; i < 8; ++i) shuffled |= (bytes >> 8 * (sources[i] & 7U) & 0xffU) << 8 * i;
  store(to, shuffled & ~((load<uint64_t>(sources) >> 7U & kEveryByte) * 0xff));
#endif
}

// Copies the marked bytes of each array, and returns their number. `to` may be `from`.
template <size_t kArrays>
[[gnu::noinline]] size_t keep_marked(const uint8_t* const* from, const uint8_t* bitmap,
                                     size_t count, uint8_t* const* to) {
  // Copies, which the compiler can keep in registers across the stores.
  const uint8_t* sources[kArrays];
  uint8_t* targets[kArrays];
  for (size_t each = 0; each < kArrays; ++each) {
    sources[each] = from[each];
    targets[each] = to[each];
  }
  const size_t bytes = bitmap_bytes(count);
  size_t kept = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < bytes; ++i) {
    const size_t bits = bitmap[i];
    for (size_t each = 0; each < kArrays; ++each) {
      shuffle_eight(sources[each] + 8 * i, kShuffles.gathering[bits], targets[each] + kept);
    }
    kept += kShuffles.marks[bits];
  }
  return kept;
}

// Undoes keep_marked(), with zeros where nothing is marked.
template <size_t kArrays>
[[gnu::noinline]] void restore_marked(const uint8_t* const* from, const uint8_t* bitmap,
                                      size_t count, uint8_t* const* to) {
  const uint8_t* sources[kArrays];
  uint8_t* targets[kArrays];
  for (size_t each = 0; each < kArrays; ++each) {
    sources[each] = from[each];
    targets[each] = to[each];
  }
  const size_t bytes = bitmap_bytes(count);
  size_t taken = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < bytes; ++i) {
    const size_t bits = bitmap[i];
    for (size_t each = 0; each < kArrays; ++each) {
      shuffle_eight(sources[each] + taken, kShuffles.scattering[bits], targets[each] + 8 * i);
    }
    taken += kShuffles.marks[bits];
  }
}

// Calls visit.operator()<N>(first) for a few arrays at a time, which then share the look-ups.
template <typename Visit>
void in_batches(size_t arrays, Visit visit) {
  size_t first = 0;
  for (; first + 4 <= arrays; first += 4) visit.template operator()<4>(first);
  if (arrays - first == 3) visit.template operator()<3>(first);
  if (arrays - first == 2) visit.template operator()<2>(first);
  if (arrays - first == 1) visit.template operator()<1>(first);
}

}  // namespace
}  // namespace bucketline
