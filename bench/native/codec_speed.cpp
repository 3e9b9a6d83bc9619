// Times the lossless codec on a file of floats, in every build that this processor can run:
//
//   codec_speed FILE BYTES_OF_A_FLOAT
//
// A line gives a build's name, how many times smaller the data gets, and then the GB/s of packing,
// of unpacking and of merely reading it. The data comes from memory, in the blocks of a channel.
#include <algorithm>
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
bool time_build(const Kernels& build, Packing packing, const std::vector<std::byte>& data) {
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

}  // namespace
}  // namespace bucketline

int main(int count, char** arguments) {
  using namespace bucketline;
  if (count != 3) {
    std::cerr << "usage: codec_speed FILE BYTES_OF_A_FLOAT\n";
    return 2;
  }
  std::vector<std::byte> data(std::filesystem::file_size(arguments[1]) / kBlock * kBlock);
  std::ifstream(arguments[1], std::ios::binary)
      .read(reinterpret_cast<char*>(data.data()), static_cast<std::streamsize>(data.size()));
  const Packing packing{static_cast<uint32_t>(std::stoul(arguments[2]))};
  const auto is_right = [&](const Kernels* build) { return time_build(*build, packing, data); };
  return std::ranges::all_of(usable_kernels(), is_right) ? 0 : 1;
}
