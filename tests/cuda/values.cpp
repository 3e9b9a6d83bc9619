#include "values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "cuda/status.h"
#include "kernels/kernels.h"

namespace bucketline::testing {
namespace {

double random_real(Flavour flavour, Random& random) {
  using Limits = std::numeric_limits<double>;
  constexpr std::array<double, 4> kExact = {1, -1, 2, -2};
  constexpr std::array<double, 9> kSpecial = {Limits::infinity(),
                                              -Limits::infinity(),
                                              Limits::quiet_NaN(),
                                              0.0,
                                              -0.0,
                                              1e-40,
                                              3e-7,
                                              6e4,
                                              3e38};
  if (flavour == Flavour::kExact) return kExact[random() % kExact.size()];
  if (flavour == Flavour::kSpecial && random() % 256 == 0) {
    return kSpecial[random() % kSpecial.size()];
  }
  return std::uniform_real_distribution(-2.0, 2.0)(random);
}

double real_at(DType scalar, const std::byte* address) {
  double wide = 0;
  float single = 0;
  if (scalar == DType::kFloat64) {
    std::memcpy(&wide, address, sizeof wide);
    return wide;
  }
  kernels().widen(scalar, address, 1, &single);
  return single;
}

}  // namespace

Bytes random_values(DType dtype, size_t count, Flavour flavour, Random& random) {
  const DType scalar = scalar_of(dtype);
  Bytes bytes(count * size_of(dtype));
  if (!is_real_float(scalar)) {
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
    return bytes;
  }
  for (size_t at = 0; at < bytes.size(); at += size_of(scalar)) {
    const double wide = random_real(flavour, random);
    const auto single = static_cast<float>(wide);
    if (scalar == DType::kFloat64) {
      std::memcpy(&bytes[at], &wide, sizeof wide);
    } else {
      kernels().narrow(scalar, &single, 1, &bytes[at]);
    }
  }
  return bytes;
}

void check_same(DType dtype, std::span<const std::byte> actual, std::span<const std::byte> expected,
                const std::string& what) {
  if (actual.size() != expected.size()) throw std::logic_error(what + ": the sizes differ");
  if (std::ranges::equal(actual, expected)) return;
  const DType scalar = scalar_of(dtype);
  for (size_t at = 0; at < actual.size(); at += size_of(scalar)) {
    if (std::memcmp(&actual[at], &expected[at], size_of(scalar)) == 0) continue;
    if (!is_real_float(scalar))
      throw std::logic_error(text(what, ": the element at byte ", at, " differs"));
    const double got = real_at(scalar, &actual[at]);
    const double wanted = real_at(scalar, &expected[at]);
    if (std::isnan(got) && std::isnan(wanted)) continue;
    throw std::logic_error(
        text(what, ": byte ", at, " holds ", std::hexfloat, got, ", not ", wanted));
  }
}

void vary_magnitudes(DType dtype, Bytes& values, Random& random) {
  constexpr std::array kFactors = {0.0F, 0x1p-20F, 0x1p-10F, 0x1p-5F, 1.0F, 1.0F};
  float factor = 1;
  size_t left = 0;
  for (size_t at = 0; at < values.size(); at += size_of(dtype), --left) {
    if (left == 0) {
      left = 300 + random() % 600;
      factor = kFactors[random() % kFactors.size()];
    }
    const auto value = static_cast<float>(real_at(dtype, &values[at]));
    const float scaled = factor == 0 ? 0 : value * factor;
    kernels().narrow(dtype, &scaled, 1, &values[at]);
  }
}

DeviceBytes::DeviceBytes(const Bytes& contents) : DeviceBytes(contents.size()) {
  upload(contents, nullptr);
  cuda::require_success(cudaStreamSynchronize(nullptr), "upload");
}

void DeviceBytes::upload(const Bytes& contents, cudaStream_t stream) const {
  cuda::require_success(
      cudaMemcpyAsync(data(), contents.data(), bytes_, cudaMemcpyHostToDevice, stream), "upload");
}

void DeviceBytes::download(Bytes& contents, cudaStream_t stream) const {
  contents.resize(bytes_);
  cuda::require_success(
      cudaMemcpyAsync(contents.data(), data(), bytes_, cudaMemcpyDeviceToHost, stream), "download");
}

Bytes DeviceBytes::read() const {
  Bytes contents;
  download(contents, nullptr);
  cuda::require_success(cudaStreamSynchronize(nullptr), "run the kernels");
  return contents;
}

}  // namespace bucketline::testing
