// Turns averages back into sums, for one instruction set; see vectors.h.
//
// A sum of a few short values is short, but a third of it fills the mantissa. So the sum travels,
// and the receiver divides. The sender tries that division first, and goes on only if it gives the
// very bits that it was asked to send.
#pragma once

#include "kernels/lossless/bitmaps.h"

namespace bucketline {
namespace {

// `Bits` is the unsigned integer of a Real's size. Counts are whole vectors.
template <typename Real, typename Bits>
struct Quotients {
  using Reals = Vector<Real>;
  using Lanes = Vector<Bits>;
  static constexpr size_t kLanes = kVectorBytes / sizeof(Real);
  static constexpr Bits kMagnitude = ~Bits{0} >> 1U;
  static constexpr Bits kSmallestNormal = Bits{1} << (sizeof(Real) == 4 ? 23U : 52U);
  static constexpr Bits kInfinity = kMagnitude & ~(kSmallestNormal - 1);

  static Lanes times(Lanes value, Real factor) {
    return bits_as<Lanes>(bits_as<Reals>(value) * factor);
  }
  static Lanes over(Lanes value, Real divisor) {
    return bits_as<Lanes>(bits_as<Reals>(value) / divisor);
  }
  // Multiplying back can miss the sum by a unit in the last place.
  static Lanes shortened(Lanes product) { return (product + 2) & ~Bits{3}; }

  // Whether the sums would mostly end in a zero byte where the values do not.
  static bool would_shrink(const uint8_t* values, size_t count, Real divisor) {
    const auto short_ones = [](Lanes each) {
      return static_cast<size_t>(__builtin_popcountll(top_bits_of((each & 0xffU) == 0)));
    };
    size_t before = 0;
    size_t after = 0;
    for (size_t i = 0; i < count; i += kLanes) {
      const auto value = load<Lanes>(values + i * sizeof(Real));
      before += short_ones(value);
      after += short_ones(shortened(times(value, divisor)));
    }
    return after > before + count * sizeof(Real) / 8;
  }

  // False if some value has no such sum. Subnormals and NaNs count as having none, because what a
  // division makes of them depends on the processor and its mode.
  static bool to_sums(const uint8_t* values, size_t count, Real divisor, uint8_t* sums) {
    Lanes wrong{};
    for (size_t at = 0; at < count * sizeof(Real); at += kVectorBytes) {
      const auto value = load<Lanes>(values + at);
      const Lanes product = times(value, divisor);
      Lanes sum = shortened(product);
      if (const Lanes missed = over(sum, divisor) ^ value; !is_zero(missed)) {
        sum = missed == 0 ? sum : product;
        wrong |= over(sum, divisor) ^ value;
      }
      wrong |= bits_as<Lanes>(((value & kMagnitude) - 1 < kSmallestNormal - 1) |
                              ((sum & kMagnitude) >= kInfinity));
      store(sums + at, sum);
    }
    return is_zero(wrong);
  }

  static void from_sums(uint8_t* values, size_t count, Real divisor) {
    for (size_t at = 0; at < count * sizeof(Real); at += kVectorBytes) {
      store(values + at, over(load<Lanes>(values + at), divisor));
    }
  }
};

template <size_t kBytes>
struct QuotientsOf;
template <>
struct QuotientsOf<4> : Quotients<float, uint32_t> {};
template <>
struct QuotientsOf<8> : Quotients<double, uint64_t> {};

}  // namespace
}  // namespace bucketline
