// Times a codec on a file of floats, in every build that this processor can run:
//
//   codec_speed FILE BYTES_OF_A_FLOAT    the lossless codec
//   codec_speed FILE COMPRESSION         a lossy one, such as int4, on float32
//
// A line gives a build's name, how many times smaller the data gets, and the GB/s of floats on the
// way there and back. It ends with the GB/s of merely reading them, or for a lossy codec with the
// error's norm over the data's. The data comes from memory, in the blocks of a channel.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "base/clock.h"
#include "kernels/kernels.h"

namespace bucketline {
namespace {

constexpr size_t kBlock = size_t{256} * 1024;
constexpr int kRounds = 7;

template <typename Visit>
double gigabytes_a_second(size_t bytes, Visit visit) {
  std::vector<double> rates;
  for (int round = 0; round < kRounds; ++round) {
    const double start = now();
    for (size_t at = 0; at < bytes; at += kBlock) visit(at);
    rates.push_back(static_cast<double>(bytes) / (now() - start) / 1e9);
  }
  std::ranges::sort(rates);
  return rates[kRounds / 2];
}

// False if the data did not come back.
bool time_lossless(const Kernels& build, Packing packing, const std::vector<std::byte>& data) {
  std::vector<std::byte> slot(kBlock);
  std::vector<std::vector<std::byte>> packed;
  size_t sent = 0;
  for (size_t at = 0; at < data.size(); at += kBlock) {
    const size_t bytes = build.pack(packing, &data[at], kBlock, slot.data());
    packed.emplace_back(slot.data(), slot.data() + bytes);
    sent += bytes != 0 ? bytes : kBlock;
  }
  const double packs = gigabytes_a_second(
      data.size(), [&](size_t at) { build.pack(packing, &data[at], kBlock, slot.data()); });

  std::vector<std::byte> copy(data.size());
  const double unpacks = gigabytes_a_second(data.size(), [&](size_t at) {
    const std::vector<std::byte>& block = packed[at / kBlock];
    if (block.empty()) {
      std::memcpy(&copy[at], &data[at], kBlock);
    } else {
      build.unpack(block.data(), block.size(), &copy[at], kBlock);
    }
  });

  // The C library's comparison reads at full speed, and its other operand stays in the cache.
  const std::vector<std::byte> zeros(data.size(), std::byte{});
  const std::vector<std::byte> page(4096);
  bool is_right = copy == data;
  const double reads = gigabytes_a_second(data.size(), [&](size_t at) {
    for (size_t i = at; i < at + kBlock; i += page.size()) {
      is_right &= std::memcmp(&zeros[i], page.data(), page.size()) == 0;
    }
  });
  std::cout << build.instruction_set << ' '
            << static_cast<double>(data.size()) / static_cast<double>(sent) << ' ' << packs << ' '
            << unpacks << ' ' << reads << '\n';
  return is_right;
}

void time_lossy(const Kernels& build, Compression codec, const std::vector<std::byte>& data) {
  constexpr size_t kPlainCell = kCellElements * sizeof(float);
  const auto* values = reinterpret_cast<const float*>(data.data());
  std::vector<std::byte> encoded(data.size() / kPlainCell * cell_bytes(codec));
  std::vector<float> decoded(data.size() / sizeof(float));
  const auto message = [&](size_t at) { return &encoded[at / kPlainCell * cell_bytes(codec)]; };
  const double encodes = gigabytes_a_second(data.size(), [&](size_t at) {
    build.encode(codec, &values[at / sizeof(float)], kBlock / kPlainCell, message(at));
  });
  const double decodes = gigabytes_a_second(data.size(), [&](size_t at) {
    build.decode(codec, message(at), kBlock / kPlainCell, &decoded[at / sizeof(float)]);
  });

  double squared_errors = 0;
  double squares = 0;
  for (size_t i = 0; i < decoded.size(); ++i) {
    const double value = values[i];
    squared_errors += (decoded[i] - value) * (decoded[i] - value);
    squares += value * value;
  }
  std::cout << build.instruction_set << ' '
            << static_cast<double>(data.size()) / static_cast<double>(encoded.size()) << ' '
            << encodes << ' ' << decodes << ' ' << std::sqrt(squared_errors / squares) << '\n';
}

}  // namespace
}  // namespace bucketline

int main(int count, char** arguments) {
  using namespace bucketline;
  if (count != 3) {
    std::cerr << "usage: codec_speed FILE (BYTES_OF_A_FLOAT | COMPRESSION)\n";
    return 2;
  }
  std::vector<std::byte> data(std::filesystem::file_size(arguments[1]) / kBlock * kBlock);
  std::ifstream(arguments[1], std::ios::binary)
      .read(reinterpret_cast<char*>(data.data()), static_cast<std::streamsize>(data.size()));
  for (size_t number = 1; number < kCompressionNames.size(); ++number) {
    if (kCompressionNames[number] != arguments[2]) continue;
    for (const Kernels* build : usable_kernels()) {
      time_lossy(*build, static_cast<Compression>(number), data);
    }
    return 0;
  }
  const Packing packing{static_cast<uint32_t>(std::stoul(arguments[2]))};
  const auto is_right = [&](const Kernels* build) { return time_lossless(*build, packing, data); };
  return std::ranges::all_of(usable_kernels(), is_right) ? 0 : 1;
}
