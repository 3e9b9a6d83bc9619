// Every build of the kernels that this processor can run, against plain arithmetic and each other.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "base/error.h"
#include "builds.h"
#include "call/codec_format.h"
#include "kernels/kernels.h"
#include "seeded.h"

namespace bucketline::testing {
namespace {

using Bytes = std::vector<std::byte>;

float value_of(uint16_t bits, DType dtype) {
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16U);
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  const float special = fraction == 0 ? INFINITY : NAN;
  const float finite = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  return std::copysign(exponent == 31 ? special : finite, bits >> 15 == 0 ? 1.0F : -1.0F);
}

TEST_CASE("every 16 bit value converts and rounds to nearest even") {
  for (const Kernels* build : builds()) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      const auto narrowed = [&](float value) {
        uint16_t bits = 0;
        build->narrow(dtype, &value, 1, reinterpret_cast<std::byte*>(&bits));
        return bits;
      };
      for (unsigned number = 0; number <= 0xffff; ++number) {
        const auto bits = static_cast<uint16_t>(number);
        float wide = 0;
        build->widen(dtype, reinterpret_cast<const std::byte*>(&bits), 1, &wide);
        if (std::isnan(value_of(bits, dtype))) {
          REQUIRE((std::isnan(wide) && std::isnan(value_of(narrowed(wide), dtype))));
          continue;
        }
        REQUIRE_MESSAGE((wide == value_of(bits, dtype) && narrowed(wide) == bits),
                        build->instruction_set);
        const float next = value_of(bits + 1, dtype);
        if (!std::isfinite(next)) continue;
        const float tie = wide + (next - wide) / 2;
        REQUIRE_MESSAGE(
            (narrowed(tie) == bits + bits % 2 && narrowed(std::nextafter(tie, wide)) == bits &&
             narrowed(std::nextafter(tie, next)) == bits + 1),
            build->instruction_set);
      }
      REQUIRE(std::isinf(value_of(narrowed(3.4e38F), dtype)));
      REQUIRE(std::isnan(value_of(narrowed(std::bit_cast<float>(0x7fffffffU)), dtype)));
    }
  }
}

// Random bits, but no float is inf or NaN: processors differ in which NaN they pass on.
Bytes random_elements(size_t count, DType dtype, std::mt19937& random) {
  Bytes bytes(count * size_of(dtype));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  for (size_t top = size_of(dtype) - 1; is_real_float(dtype) && top < bytes.size();
       top += size_of(dtype)) {
    bytes[top] &= std::byte{0xbf};
  }
  return bytes;
}

TEST_CASE("all builds reduce to the same bits") {
  std::mt19937 random = seeded(1);
  const std::array scales = {0.25, 0.5, 0.25, 0.125, 0.125};
  for (size_t trial = 0; trial < 4000; ++trial) {
    const auto dtype = scalar_of(static_cast<DType>(trial % 10));
    const auto op = static_cast<ReduceOp>(trial / 10 % 5);
    if (op == ReduceOp::kAvg && !is_real_float(dtype)) continue;
    const size_t count = 1 + random() % 200;
    std::vector<Bytes> data(2 + random() % 4);
    std::vector<const std::byte*> inputs;
    for (Bytes& input : data) {
      input = random_elements(count, dtype, random);
      inputs.push_back(input.data());
    }
    const size_t bytes = data.front().size();
    Bytes first;
    for (const Kernels* build : builds()) {
      // In place, with a guard after the second output.
      Bytes own = data.front();
      Bytes copy(bytes + 1, std::byte{42});
      inputs.front() = own.data();
      build->reducer(dtype, op)(
          {inputs.data(), inputs.size(), scales.data(), 0.625, own.data(), copy.data(), bytes});
      if (first.empty()) first = own;
      REQUIRE_MESSAGE((own == first && std::memcmp(own.data(), copy.data(), bytes) == 0 &&
                       copy.back() == std::byte{42}),
                      text(build->instruction_set, " ", name(dtype), " ", name(op)));
    }
  }
}

TEST_CASE("int8 cells keep their bound in all builds") {
  std::mt19937 random = seeded(1);
  for (int exponent = -149; exponent < 126; ++exponent) {
    std::array<float, kCellElements> values{};
    float largest = 0;
    for (float& value : values) {
      value = std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random), exponent);
      largest = std::max(largest, std::abs(value));
    }
    Bytes first;
    for (const Kernels* build : builds()) {
      Bytes cell(cell_bytes(Compression::kInt8));
      std::array<float, kCellElements> decoded{};
      build->encode(Compression::kInt8, values.data(), 1, cell.data());
      build->decode(Compression::kInt8, cell.data(), 1, decoded.data());
      if (first.empty()) first = cell;
      REQUIRE_MESSAGE(cell == first, build->instruction_set);
      for (size_t i = 0; i < kCellElements; ++i) {
        REQUIRE(std::abs(decoded[i] - values[i]) <= largest / 253.9F + 0x1p-142F);
      }
    }
  }
}

using CellValues = std::array<float, kCellElements>;
constexpr size_t kSubcell = 32;

struct Int4Trip {
  Bytes cell = Bytes(cell_bytes(Compression::kInt4), std::byte{42});
  CellValues decoded{};
};

// Encodes and decodes with every build, and requires the same bits from all.
Int4Trip through_int4(const CellValues& values) {
  std::vector<Int4Trip> trips;
  for (const Kernels* build : builds()) {
    Int4Trip& trip = trips.emplace_back();
    build->encode(Compression::kInt4, values.data(), 1, trip.cell.data());
    build->decode(Compression::kInt4, trip.cell.data(), 1, trip.decoded.data());
    using Bits = std::array<uint32_t, kCellElements>;
    const bool is_same = trip.cell == trips[0].cell &&
                         std::bit_cast<Bits>(trip.decoded) == std::bit_cast<Bits>(trips[0].decoded);
    REQUIRE_MESSAGE(is_same, build->instruction_set);
  }
  return trips[0];
}

TEST_CASE("int4 takes the nearest of its 16 levels") {
  std::vector<double> levels = {0, 1};
  for (const double numerator : {4, 10, 18, 28, 40, 54, 70}) {
    levels.insert(levels.end(), {numerator / 88, -numerator / 77});
  }
  for (const float scale : {3.0F, -0.375F}) {
    for (int step = -4999; step < 5000; ++step) {
      const double ratio = (step + 0.37) / 5000;
      const size_t at = 1 + (step + 5000) % (kCellElements - 1);
      CellValues values{};
      values[at ^ 1U] = scale;
      values[at] = static_cast<float>(ratio * scale);
      const double nearest =
          std::ranges::min(levels, {}, [&](double level) { return std::abs(level - ratio); });
      const CellValues decoded = through_int4(values).decoded;
      REQUIRE(std::abs(decoded[at] / scale - nearest) < 1e-6);
      REQUIRE(decoded[at ^ 1U] == scale);
    }
  }
}

TEST_CASE("int4 keeps its bound at every magnitude and does not round its own values again") {
  std::mt19937 random = seeded(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (int exponent = -149; exponent <= 128; ++exponent) {
    CellValues values{};
    for (size_t i = 0; i < kCellElements; ++i) {
      // Each subcell is far smaller than the one before, and a fifth of the values are zero.
      const int own_exponent = exponent - static_cast<int>(i / kSubcell) * 9;
      values[i] = random() % 5 == 0 ? 0 : std::ldexp(uniform(random) * 0.999F, own_exponent);
    }
    values[1] = -values[0];
    if (exponent == 128) values[2] = -(values[3] = std::numeric_limits<float>::max());
    const Int4Trip trip = through_int4(values);
    for (size_t first = 0; first < kCellElements; first += kSubcell) {
      double largest = 0;
      for (size_t i = first; i < first + kSubcell; ++i) {
        largest = std::max<double>(largest, std::abs(values[i]));
      }
      for (size_t i = first; i < first + kSubcell; ++i) {
        const double error = std::abs(double{trip.decoded[i]} - values[i]);
        REQUIRE(error <= (values[i] == 0 ? 0 : largest * 0.104 + 0x1p-133));
        REQUIRE(std::abs(trip.decoded[i]) <= largest);
      }
    }
    REQUIRE(through_int4(trip.decoded).cell == trip.cell);
  }
}

TEST_CASE("int4 encodes zeros as zero bytes and an inf or a NaN as a subcell of NaN") {
  CellValues values{};
  values[7] = -0.0F;
  REQUIRE(through_int4(values).cell == Bytes(cell_bytes(Compression::kInt4)));

  for (const uint32_t bits : {0x7f800000U, 0xff800000U, 0x7f800001U, 0xffffffffU}) {
    for (size_t at = 0; at < kCellElements; ++at) {
      values.fill(1);
      values[at] = std::bit_cast<float>(bits);
      const CellValues decoded = through_int4(values).decoded;
      for (size_t i = 0; i < kCellElements; ++i) {
        REQUIRE((i / kSubcell == at / kSubcell ? std::isnan(decoded[i]) : decoded[i] == 1));
      }
    }
  }
}

TEST_CASE("int4 takes up half of a residual and drops all of one that is too large") {
  const ResidualLimit limit = residual_limit(Compression::kInt4, 2);
  const auto taken_up = [&](const Kernels* build, float value, float residual) {
    build->take_up(limit, 1, &residual, &value);
    return std::array{value, residual};
  };
  for (const Kernels* build : builds()) {
    REQUIRE(taken_up(build, 8, 8) == std::array{12.0F, 4.0F});
    REQUIRE(taken_up(build, 8, 9) == std::array{8.0F, 0.0F});
    REQUIRE(taken_up(build, 0, 9) == std::array{0.0F, 9.0F});
  }
}

}  // namespace
}  // namespace bucketline::testing
