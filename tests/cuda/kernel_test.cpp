// Holds the GPU's kernels to the bits of the host's. Linked once with the stand-in, and once with
// the real runtime for a GPU and compute-sanitizer.
#include <algorithm>
#include <array>
#include <cstdio>
#include <list>

#include "base/error.h"
#include "call/shares.h"
#include "cuda/kernels/kernels.h"
#include "kernels/kernels.h"
#include "seeded.h"
#include "values.h"

namespace bucketline::testing {
namespace {

namespace gpu = cuda::kernels;

constexpr std::array kFloats = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                DType::kFloat64};
constexpr size_t kMargin = 48;

// The host's copy of some device memory, whose range begins `skew` bytes past an aligned address.
// What is to be written has a margin behind it, and what is only read ends with the allocation.
struct Twin {
  Twin(DType type, size_t offset, size_t length, size_t margin, Random& random)
      : dtype(type),
        skew(offset),
        host(random_values(dtype, (skew + length + margin) / size_of(dtype), Flavour::kSpecial,
                           random)),
        device(host) {}

  std::byte* on_host() { return host.data() + skew; }
  std::byte* on_device() const { return device.data() + skew; }
  void compare(const std::string& what) const { check_same(dtype, device.read(), host, what); }

  DType dtype;
  size_t skew;
  Bytes host;
  DeviceBytes device;
};

void scale_on_host(const gpu::Scaling& scaling, const std::byte* from, std::byte* to,
                   size_t bytes) {
  if (!scaling.changes_values()) {
    std::copy_n(from, bytes, to);
    return;
  }
  kernels().reducer(scaling.dtype, ReduceOp::kAvg)(
      {&from, 1, &scaling.factor, scaling.divisor, to, nullptr, bytes});
}

void copy_at_every_skew(const gpu::Scaling& scaling, Random& random) {
  const size_t unit = size_of(scaling.dtype);
  for (const size_t count : {1, 7, 17, 31, 48, 63, 200, 16384 + 37}) {
    std::list<Twin> sources;
    std::list<Twin> targets;
    std::vector<gpu::Copy> copies;
    for (size_t from = 0; from < 16; from += unit) {
      for (size_t to = 0; to < 16; to += count > 200 ? 5 * unit : unit) {
        Twin& source = sources.emplace_back(scaling.dtype, from, count * unit, 0, random);
        Twin& target = targets.emplace_back(scaling.dtype, to, count * unit, kMargin, random);
        scale_on_host(scaling, source.on_host(), target.on_host(), count * unit);
        copies.push_back({source.on_device(), target.on_device(), count * unit});
      }
    }
    gpu::copy(copies, scaling, nullptr);
    for (const Twin& target : targets) target.compare(text(count, " of ", name(scaling.dtype)));
  }
}

void copies() {
  Random random = seeded(1);
  copy_at_every_skew({}, random);
  for (const DType dtype : kFloats) {
    copy_at_every_skew({dtype, 0.25, 1}, random);
    copy_at_every_skew({dtype, 1, 0.75}, random);
  }
}

struct Strides {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

void copy_strided_once(DType dtype, const Strides& layout, bool is_whole, Random& random) {
  const size_t unit = size_of(dtype);
  Span view = Span::strided(nullptr, unit, layout.sizes, layout.strides);
  const size_t offset = is_whole ? 0 : random() % (view.bytes / unit / 3) * unit;
  const size_t bytes = is_whole ? view.bytes : view.bytes / unit / 2 * unit;
  Twin source(dtype, 0, view.extent(), 0, random);
  Twin fused(dtype, is_whole ? 0 : unit, bytes, kMargin, random);
  Twin target(dtype, 0, view.extent(), kMargin, random);
  view.data = source.on_device();
  gpu::copy_strided(gpu::Direction::kFuse, view, offset, bytes, fused.on_device(), nullptr);
  view.data = target.on_device();
  gpu::copy_strided(gpu::Direction::kUnfuse, view, offset, bytes, fused.on_device(), nullptr);

  view.data = source.on_host();
  view.gather(offset, bytes, fused.on_host());
  view.data = target.on_host();
  view.scatter(offset, bytes, fused.on_host());
  fused.compare(text("fused ", view.bytes / unit, " ", name(dtype)));
  target.compare(text("unfused ", view.bytes / unit, " ", name(dtype)));
}

void strided_copies() {
  Random random = seeded(2);
  const std::array<Strides, 5> layouts = {{
      {{3, 5, 7, 4}, {5, 120, 16, 1}},
      {{40, 48}, {64, 1}},                 // rows of whole vectors
      {{150, 70}, {1, 151}},               // transposed
      {{3, 20, 6, 7}, {900, 1, 145, 20}},  // channels last, with gaps
      {{9, 40, 3}, {120, 1, 40}},          // too few columns for tiles
  }};
  for (const DType dtype :
       {DType::kBool, DType::kFloat16, DType::kInt32, DType::kFloat64, DType::kComplex128}) {
    for (const Strides& layout : layouts) {
      for (const bool is_whole : {true, false}) copy_strided_once(dtype, layout, is_whole, random);
    }
  }
}

void reduce_once(DType dtype, ReduceOp op, int count, size_t elements, Random& random) {
  const size_t bytes = elements * size_of(dtype);
  const size_t stride = round_up(bytes, 16);
  const auto any_skew = [&] { return random() % 2 * (random() % 16 * size_of(dtype) % 16); };
  const int local_at = static_cast<int>(random() % (count + 1)) - 1;
  const size_t senders = count - (local_at < 0 ? 0 : 1);
  Twin received(dtype, 0, (senders - 1) * stride + bytes, 0, random);
  Twin local(dtype, any_skew(), bytes, 0, random);
  Twin apart(dtype, any_skew(), bytes, kMargin, random);
  Twin& result = local_at >= 0 && random() % 2 == 0 ? local : apart;

  std::vector<const std::byte*> inputs;
  std::vector<double> scales;
  for (int i = 0, next = 0; i < count; ++i) {
    inputs.push_back(i == local_at ? local.on_host() : received.on_host() + next++ * stride);
    scales.push_back(i < int{gpu::kDistinctScales} ? 1.0 / (2 << random() % 3) : scales.back());
  }
  const std::vector<float> narrow_scales(scales.begin(), scales.end());
  gpu::reduce({dtype,
               op,
               {count, local_at, received.on_device(), stride},
               local.on_device(),
               result.on_device(),
               bytes,
               narrow_scales,
               0.75},
              nullptr);
  kernels().reducer(dtype, op)(
      {inputs.data(), inputs.size(), scales.data(), 0.75, result.on_host(), nullptr, bytes});
  result.compare(text(name(op), " of ", count, " times ", elements, " ", name(dtype)));
}

void reductions() {
  Random random = seeded(3);
  for (int type = 0; is_reducible(static_cast<DType>(type)); ++type) {
    for (size_t operation = 0; operation < kOpNames.size(); ++operation) {
      const auto dtype = static_cast<DType>(type);
      const auto op = static_cast<ReduceOp>(operation);
      if (is_bitwise(op) || kernels().reducer(dtype, op) == nullptr) continue;
      for (const int count : {2, 3, 8, 40}) {
        for (const size_t elements : {1, 5, 33, 63, 300})
          reduce_once(dtype, op, count, elements, random);
      }
      reduce_once(dtype, op, 2, size_t{3} * 8192 / size_of(dtype) + 3, random);
    }
  }
}

// A rank sends a tensor to itself, and averages the two copies: each of the three kinds of step.
void code_once(Compression codec, DType dtype, size_t first, size_t count, bool is_aligned,
               Random& random) {
  const Kernels& host = kernels();
  const size_t cells = divide_up(first + count, kCellElements);
  const size_t unit = size_of(dtype);
  const auto skew = [&] { return (first + (is_aligned ? 0 : random() % 2)) * unit % 16; };
  Twin tensor(dtype, skew(), count * unit, 0, random);
  Twin residual(dtype, skew(), count * unit, 0, random);
  for (Twin* twin : {&tensor, &residual}) {
    vary_magnitudes(dtype, twin->host, random);
    twin->device.upload(twin->host, nullptr);
  }
  const ResidualLimit limit = residual_limit(codec, 3);
  Twin copy(dtype, 0, count * unit, kMargin, random);
  const DeviceBytes inward(cells * cell_bytes(codec));
  const DeviceBytes outward(cells * cell_bytes(codec));
  const gpu::Segment own{tensor.on_device(), residual.on_device(), first, count};
  const gpu::Segment other{copy.on_device(), nullptr, first, count};
  gpu::run_codec({codec, dtype, {1, 0}, cells, inward.data(), false, 1, 1, true, limit}, {&own, 1},
                 nullptr);
  gpu::run_codec(
      {codec, dtype, {2, 1, inward.data()}, cells, outward.data(), true, 3, 2, true, limit},
      {&own, 1}, nullptr);
  gpu::run_codec({codec, dtype, {1, gpu::Operands::kNoLocal, outward.data()}, cells, nullptr, true},
                 {&other, 1}, nullptr);

  std::vector<float> decoded(cells * kCellElements);
  Bytes message(cells * cell_bytes(codec));
  for (const float divisor : {1.0F, 3.0F}) {
    std::vector<float> values(decoded.size());
    std::vector<float> carried(decoded.size());
    host.widen(dtype, tensor.on_host(), count, &values[first]);
    host.widen(dtype, residual.on_host(), count, &carried[first]);
    for (size_t at = 0; at < values.size(); at += kCellElements) {
      host.take_up(limit, kCellElements, &carried[at], &values[at]);
    }
    if (divisor != 1) host.add(decoded.data(), cells, values.data());
    host.divide(divisor, cells, values.data());
    host.encode(codec, values.data(), cells, message.data());
    host.decode(codec, message.data(), cells, decoded.data());
    host.keep_error(values.data(), decoded.data(), divisor == 1 ? 1 : 6, cells, carried.data());
    host.narrow(dtype, &carried[first], count, residual.on_host());
  }
  for (Twin* twin : {&tensor, &copy}) host.narrow(dtype, &decoded[first], count, twin->on_host());
  for (const Twin* twin : {&tensor, &copy, &residual}) {
    twin->compare(text(name(codec), " of ", count, " ", name(dtype), " from ", first));
  }
}

void codecs() {
  Random random = seeded(4);
  for (const Compression codec :
       {Compression::kFp16, Compression::kBf16, Compression::kInt8, Compression::kInt4}) {
    for (const DType dtype : kFloats) {
      if (!shrinks(codec, dtype)) continue;
      for (const size_t count : {1, 9, 255, 256, 257, 5000}) {
        for (const bool is_aligned : {true, false}) {
          code_once(codec, dtype, 0, count, is_aligned, random);
          code_once(codec, dtype, has_scales(codec) ? 512 : 251, count, is_aligned, random);
        }
      }
    }
  }
}

}  // namespace
}  // namespace bucketline::testing

// A difference throws. It does without doctest, so that the GPU check needs no download.
int main() {
  using namespace bucketline::testing;
  bucketline::cuda::kernels::preload();
  copies();
  strided_copies();
  reductions();
  codecs();
  std::puts("copies, strided copies, reductions and codecs have the host's bits");
}
