// Conversions and codecs, for one instruction set; see vectors.h.
#pragma once

#include "call/codec_format.h"
#include "call/int4_format.h"
#include "kernels/vectors.h"

namespace bucketline {
namespace {

// Turns `count` elements into as many of another size, a vector at a time.
template <typename In, typename Convert>
void convert(const void* from, size_t count, void* to, Convert each) {
  using Out = decltype(each(In{}));
  constexpr size_t kInBytes = sizeof(In) / kFloatLanes;
  constexpr size_t kOutBytes = sizeof(Out) / kFloatLanes;
  const auto* in = static_cast<const std::byte*>(from);
  auto* out = static_cast<std::byte*>(to);
  size_t at = 0;
  for (; at + kFloatLanes <= count; at += kFloatLanes) {
    store(out + at * kOutBytes, each(load<In>(in + at * kInBytes)));
  }
  if (at == count) return;
  In tail{};
  __builtin_memcpy(&tail, in + at * kInBytes, (count - at) * kInBytes);
  const Out result = each(tail);
  __builtin_memcpy(out + at * kOutBytes, &result, (count - at) * kOutBytes);
}

inline void widen(DType dtype, const std::byte* from, size_t count, float* to) {
  if (dtype == DType::kFloat16) {
    convert<HalfWords>(from, count, to, [](HalfWords half) { return from_float16(half); });
  } else if (dtype == DType::kBFloat16) {
    convert<HalfWords>(from, count, to, [](HalfWords half) { return from_bfloat16(half); });
  } else if (dtype == DType::kFloat32) {
    __builtin_memcpy(to, from, count * sizeof(float));
  } else {
    for (size_t i = 0; i < count; ++i) {
      to[i] = static_cast<float>(load<double>(from + i * sizeof(double)));
    }
  }
}

inline void narrow(DType dtype, const float* from, size_t count, std::byte* to) {
  if (dtype == DType::kFloat16) {
    convert<Floats>(from, count, to, [](Floats value) { return to_float16(value); });
  } else if (dtype == DType::kBFloat16) {
    convert<Floats>(from, count, to, [](Floats value) { return to_bfloat16(value); });
  } else if (dtype == DType::kFloat32) {
    __builtin_memcpy(to, from, count * sizeof(float));
  } else {
    for (size_t i = 0; i < count; ++i) store(to + i * sizeof(double), static_cast<double>(from[i]));
  }
}

constexpr size_t kInt8CellBytes = cell_bytes(Compression::kInt8);
constexpr int32_t kInfinityBits = 0x7f800000;

// Magnitudes order like their bits, with inf and NaN on top.
inline Ints magnitude_bits(Floats value) {
  return bits_as<Ints>(value) & 0x7fffffff;
}

inline int32_t largest_magnitude_bits(const float* values, size_t count) {
  Ints largest{};
  const size_t whole = count - count % kFloatLanes;
  for (size_t at = 0; at < whole; at += kFloatLanes) {
    const Ints size = magnitude_bits(load<Floats>(values + at));
    largest = size > largest ? size : largest;
  }
  int32_t top = 0;
  for (size_t lane = 0; lane < kFloatLanes; ++lane) top = largest[lane] > top ? largest[lane] : top;
  for (size_t at = whole; at < count; ++at) {
    const int32_t size = bits_as<int32_t>(values[at]) & 0x7fffffff;
    top = size > top ? size : top;
  }
  return top;
}

inline void encode_int8_cell(const float* values, std::byte* to) {
  const int32_t top = largest_magnitude_bits(values, kCellElements);
  const float scale = top >= kInfinityBits ? __builtin_nanf("") : bits_as<float>(top) / 127;
  store(to, scale);
  auto* __restrict levels = reinterpret_cast<int8_t*>(to + sizeof scale);
  if (!(scale > 0)) {
    __builtin_memset(levels, 0, kCellElements);
    return;
  }
  // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  for (size_t i = 0; i < kCellElements; ++i) {
    const int32_t level =
        bits_as<int32_t>(values[i] / scale + kRounder) - bits_as<int32_t>(kRounder);
    // Only a subnormal scale is coarse enough to need the clamp.
    const int32_t capped = level > 127 ? 127 : level;
    levels[i] = static_cast<int8_t>(capped < -127 ? -127 : capped);
  }
}

inline void decode_int8_cell(const std::byte* from, float* __restrict values) {
  const auto scale = load<float>(from);
  const auto* levels = reinterpret_cast<const int8_t*>(from + sizeof scale);
  for (size_t i = 0; i < kCellElements; ++i) values[i] = scale * static_cast<float>(levels[i]);
}

inline void encode_int4_cell(const float* values, std::byte* to) {
  using namespace int4_format;
  Cell cell{};
  // All scales come first, so that no division waits for its own.
  for (size_t subcell = 0; subcell < kSubcells; ++subcell) {
    uint32_t largest = 0;
    for (size_t i = 0; i < kSubcellElements; ++i) {
      const uint32_t key = sort_key(bits_as<uint32_t>(values[subcell * kSubcellElements + i]));
      largest = key > largest ? key : largest;
    }
    cell.scales[subcell] = static_cast<uint16_t>(scale_bits(largest) >> 16U);
  }
  for (size_t subcell = 0; subcell < kSubcells; ++subcell) {
    if (cell.scales[subcell] == 0) continue;
    const auto scale = bits_as<float>(uint32_t{cell.scales[subcell]} << 16U);
    const auto shift = static_cast<unsigned>(subcell * kCodeBits);
    for (size_t i = 0; i < kSubcellElements; ++i) {
      cell.codes[i] |= code_of(values[subcell * kSubcellElements + i] / scale) << shift;
    }
  }
  store(to, cell);
}

inline void decode_int4_cell(const std::byte* from, float* __restrict values) {
  using namespace int4_format;
  const auto cell = load<Cell>(from);
  for (size_t subcell = 0; subcell < kSubcells; ++subcell) {
    const auto scale = bits_as<float>(uint32_t{cell.scales[subcell]} << 16U);
    const auto shift = static_cast<unsigned>(subcell * kCodeBits);
    for (size_t i = 0; i < kSubcellElements; ++i) {
      values[subcell * kSubcellElements + i] = level_of(cell.codes[i] >> shift & 15U) * scale;
    }
  }
}

inline DType wire_type(Compression codec) {
  return codec == Compression::kFp16 ? DType::kFloat16 : DType::kBFloat16;
}

inline void encode(Compression codec, const float* values, size_t cells, std::byte* to) {
  if (codec == Compression::kInt8) {
    for (size_t cell = 0; cell < cells; ++cell) {
      encode_int8_cell(values + cell * kCellElements, to + cell * kInt8CellBytes);
    }
  } else if (codec == Compression::kInt4) {
    for (size_t cell = 0; cell < cells; ++cell) {
      encode_int4_cell(values + cell * kCellElements, to + cell * sizeof(int4_format::Cell));
    }
  } else {
    narrow(wire_type(codec), values, cells * kCellElements, to);
  }
}

inline void decode(Compression codec, const std::byte* from, size_t cells, float* values) {
  if (codec == Compression::kInt8) {
    for (size_t cell = 0; cell < cells; ++cell) {
      decode_int8_cell(from + cell * kInt8CellBytes, values + cell * kCellElements);
    }
  } else if (codec == Compression::kInt4) {
    for (size_t cell = 0; cell < cells; ++cell) {
      decode_int4_cell(from + cell * sizeof(int4_format::Cell), values + cell * kCellElements);
    }
  } else {
    widen(wire_type(codec), from, cells * kCellElements, values);
  }
}

inline void add(const float* __restrict addend, size_t cells, float* __restrict values) {
  for (size_t i = 0; i < cells * kCellElements; ++i) values[i] += addend[i];
}

inline void divide(float divisor, size_t cells, float* values) {
  for (size_t i = 0; i < cells * kCellElements; ++i) values[i] /= divisor;
}

inline void keep_error(const float* values, const float* decoded, float factor, size_t cells,
                       float* residual) {
  for (size_t i = 0; i < cells * kCellElements; i += kFloatLanes) {
    const Floats error = (load<Floats>(values + i) - load<Floats>(decoded + i)) * factor;
    const Floats finite = magnitude_bits(error) < kInfinityBits ? error : Floats{};
    store(residual + i, load<Floats>(residual + i) + finite);
  }
}

inline void take_up(ResidualLimit limit, size_t count, float* __restrict residual,
                    float* __restrict values) {
  const auto top = bits_as<float>(largest_magnitude_bits(values, count));
  if (top == 0) return;
  const float most = limit.share * (top < limit.floor ? limit.floor : top);
  if (bits_as<float>(largest_magnitude_bits(residual, count)) <= most) {
    for (size_t i = 0; i < count; ++i) values[i] += residual[i] * (1 - limit.held_back);
    if (limit.held_back != 0) {
      for (size_t i = 0; i < count; ++i) residual[i] *= limit.held_back;
      return;
    }
  }
  __builtin_memset(residual, 0, count * sizeof(float));
}

}  // namespace
}  // namespace bucketline
