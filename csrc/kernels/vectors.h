// Vectors of BUCKETLINE_VECTOR_BYTES bytes, and the number formats read into them.
//
// Each instruction set compiles this header with flags of its own. Everything has internal linkage,
// or the linker could hand one build's code to a processor that cannot run it.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace bucketline {
namespace {

constexpr size_t kVectorBytes = BUCKETLINE_VECTOR_BYTES;
constexpr size_t kFloatLanes = kVectorBytes / sizeof(float);

template <typename Element, size_t kBytes>
struct VectorType {
  // GCC drops the attribute from a dependent alias. NOLINTNEXTLINE(modernize-use-using)
  typedef Element Type __attribute__((vector_size(kBytes)));
};
template <typename Element, size_t kBytes = kVectorBytes>
using Vector = typename VectorType<Element, kBytes>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Ints = Vector<int32_t>;
using HalfWords = Vector<uint16_t, kVectorBytes / 2>;

template <typename Value>
Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename Value>
void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

#if defined(__AVX512F__)
// The masked forms, because GCC takes the unmasked ones to read an uninitialised value.
inline Floats from_float16(HalfWords half) {
  return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(half));
}
inline HalfWords to_float16(Floats value) {
  return bits_as<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
inline Floats from_float16(HalfWords half) {
  return _mm256_cvtph_ps(bits_as<__m128i>(half));
}
inline HalfWords to_float16(Floats value) {
  return bits_as<HalfWords>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
inline Floats from_float16(HalfWords half) {
  const Words word = __builtin_convertvector(half, Words);
  const Words shifted = (word & 0x7fffU) << 13U;
  const Words exponent = shifted >> 23U;
  const Words subnormal = bits_as<Words>(bits_as<Floats>(shifted + (113U << 23U)) - 0x1p-14F);
  const Words special = (shifted << 9U) == 0 ? shifted | 0x7f800000U : shifted | 0x7fc00000U;
  const Words normal = exponent == 31 ? special : shifted + (112U << 23U);
  return bits_as<Floats>((exponent == 0 ? subnormal : normal) | ((word & 0x8000U) << 16U));
}
inline HalfWords to_float16(Floats value) {
  const Words word = bits_as<Words>(value);
  const Words size = word & 0x7fffffffU;
  // Adding one half lets the processor round to a subnormal's last place.
  const Words subnormal = bits_as<Words>(bits_as<Floats>(size) + 0.5F) - 0x3f000000U;
  const Words normal = (size - (112U << 23U) + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
  const Words special = size > 0x7f800000U ? (size >> 13U & 0x3ffU) | 0x7e00U : Words{} + 0x7c00U;
  const Words finite = size < 0x38800000U ? subnormal : normal;
  const Words half = (size >= 0x477ff000U ? special : finite) | (word >> 16U & 0x8000U);
  return __builtin_convertvector(half, HalfWords);
}
#endif

// Rounds to nearest even in the upper half of each word. A NaN survives if its lower half is zero.
inline Words round_to_bfloat16(Floats value) {
  const Words word = bits_as<Words>(value);
  return word + 0x7fffU + (word >> 16U & 1U);
}

inline Floats from_bfloat16(HalfWords half) {
  return bits_as<Floats>(__builtin_convertvector(half, Words) << 16U);
}
inline HalfWords to_bfloat16(Floats value) {
  const Words word = bits_as<Words>(value);
  const Words kept =
      (word & 0x7fffffffU) > 0x7f800000U ? word | 0x400000U : round_to_bfloat16(value);
  return __builtin_convertvector(kept >> 16U, HalfWords);
}

// A format reads kBytes of memory as two vectors of the type that it computes in.
template <typename Element>
struct Pair {
  Vector<Element> first;
  Vector<Element> second;
};

template <typename Element>
struct Plain {
  using Scalar = Element;
  static constexpr size_t kBytes = 2 * kVectorBytes;
  static Pair<Scalar> read(const std::byte* from) {
    return {load<Vector<Scalar>>(from), load<Vector<Scalar>>(from + kVectorBytes)};
  }
  static void write(std::byte* to, Pair<Scalar> pair) {
    store(to, pair.first);
    store(to + kVectorBytes, pair.second);
  }
};

struct Float16 {
  using Scalar = float;
  static constexpr size_t kBytes = kVectorBytes;
  static Pair<float> read(const std::byte* from) {
    return {from_float16(load<HalfWords>(from)), from_float16(load<HalfWords>(from + kBytes / 2))};
  }
  static void write(std::byte* to, Pair<float> pair) {
    store(to, to_float16(pair.first));
    store(to + kBytes / 2, to_float16(pair.second));
  }
};

// Splits even from odd elements, which needs no shuffle.
struct BFloat16 {
  using Scalar = float;
  static constexpr size_t kBytes = kVectorBytes;
  static Pair<float> read(const std::byte* from) {
    const auto words = load<Words>(from);
    return {bits_as<Floats>(words << 16U), bits_as<Floats>(words & 0xffff0000U)};
  }
  static void write(std::byte* to, Pair<float> pair) {
    store(to,
          round_to_bfloat16(pair.first) >> 16U | (round_to_bfloat16(pair.second) & 0xffff0000U));
  }
};

}  // namespace
}  // namespace bucketline
