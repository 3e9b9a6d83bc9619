// How the ranks talk while they set a lane up.
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace bucketline::cuda {

// A blocking all-gather of one short text for each rank.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

template <typename Value>
std::string to_hex(const Value& value) {
  std::string digits;
  for (const int byte : std::bit_cast<std::array<uint8_t, sizeof(Value)>>(value)) {
    digits += text(std::hex, std::setw(2), std::setfill('0'), byte);
  }
  return digits;
}

template <typename Value>
Value from_hex(std::string_view digits) {
  std::array<uint8_t, sizeof(Value)> bytes{};
  if (digits.size() != 2 * bytes.size()) throw Error("a rank's part in the set-up is garbled");
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::from_chars(&digits[2 * i], &digits[2 * i] + 2, bytes[i], 16);
  }
  return std::bit_cast<Value>(bytes);
}

}  // namespace bucketline::cuda
