// Prints, as JSON, each kernel's rate of bytes read and written beside that of a plain copy within
// the device. The argument is the size of a vector in bytes; it should dwarf the L2 cache.
#include <array>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "call/shares.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime.h"
#include "cuda/status.h"
#include "seeded.h"
#include "values.h"

namespace bucketline::testing {
namespace {

namespace gpu = cuda::kernels;
using cuda::require_success;

constexpr int kRepeats = 20;
constexpr int kOperands = 8;
constexpr size_t kTensors = 64;
constexpr size_t kPatternElements = 1024;

struct Subject {
  std::string name;
  size_t bytes_moved;
  std::function<void()> enqueue;
  std::function<void()> prepare = [] {};
};

using TimedEvent = std::unique_ptr<CUevent_st, cuda::Release>;

TimedEvent mark() {
  cudaEvent_t event = nullptr;
  require_success(cudaEventCreateWithFlags(&event, cudaEventDefault), "create an event");
  require_success(cudaEventRecord(event, nullptr), "record an event");
  return TimedEvent(event);
}

double bytes_per_second(const Subject& subject) {
  subject.prepare();
  subject.enqueue();
  const TimedEvent start = mark();
  for (int i = 0; i < kRepeats; ++i) subject.enqueue();
  const TimedEvent end = mark();
  require_success(cudaStreamSynchronize(nullptr), "run the kernels");
  float milliseconds = 0;
  require_success(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read the time");
  return 1e3 * kRepeats * static_cast<double>(subject.bytes_moved) / milliseconds;
}

void copy_within(std::byte* to, const std::byte* from, size_t bytes) {
  require_success(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, nullptr), "copy");
}

// Ordinary numbers whether read as float32 or as bfloat16, since division slows down on others.
void fill(std::byte* memory, size_t bytes) {
  Random random = seeded(0);
  const DeviceBytes pattern(
      random_values(DType::kBFloat16, kPatternElements, Flavour::kRough, random));
  copy_within(memory, pattern.data(), 2 * kPatternElements);
  for (size_t done = 2 * kPatternElements; done < bytes; done *= 2) {
    copy_within(memory + done, memory, std::min(done, bytes - done));
  }
  require_success(cudaStreamSynchronize(nullptr), "fill memory");
}

// Each tensor is `shortfall` bytes short of its place, which skews the ones after it.
Subject fusing(const std::string& name, std::byte* from, std::byte* to, size_t bytes,
               size_t shortfall, gpu::Scaling scaling) {
  const size_t each = bytes / kTensors - shortfall;
  std::vector<gpu::Copy> copies(kTensors);
  for (size_t i = 0; i < kTensors; ++i)
    copies[i] = {from + i * (each + shortfall), to + i * each, each};
  return {name, 2 * each * kTensors, [=] { gpu::copy(copies, scaling, nullptr); }};
}

Subject summing(DType dtype, int count, std::byte* from, std::byte* to, size_t bytes) {
  const gpu::Reduction job{dtype, ReduceOp::kSum, {count, 0, from + bytes, bytes}, from, to, bytes,
                           {}};
  return {text("sum of ", count, ", ", name(dtype)), (count + 1) * bytes,
          [=] { gpu::reduce(job, nullptr); }};
}

Subject striding(const std::string& name, gpu::Direction direction, DType dtype, std::byte* from,
                 std::byte* to, size_t bytes, bool is_transposed) {
  const auto count = static_cast<int64_t>(bytes / size_of(dtype));
  const int64_t columns = std::min<int64_t>(count / 64, 4096);
  const std::array<int64_t, 2> sizes = {count / columns, columns};
  const auto strides =
      is_transposed ? std::array<int64_t, 2>{1, sizes[0]} : std::array<int64_t, 2>{2 * columns, 1};
  const bool fuses = direction == gpu::Direction::kFuse;
  const Span view = Span::strided(fuses ? from : to, size_of(dtype), sizes, strides);
  return {name, 2 * view.bytes,
          [=] { gpu::copy_strided(direction, view, 0, view.bytes, fuses ? to : from, nullptr); }};
}

// The three steps of a compressed all-reduce on 8 ranks. Each tensor begins `skew` bytes late.
void add_codec(const std::string& label, Compression codec, DType dtype, bool has_residual,
               size_t skew, std::byte* memory, size_t bytes, std::vector<Subject>& subjects) {
  const size_t cells = bytes / sizeof(float) / kCellElements;
  const size_t plain = cells * kCellElements * size_of(dtype);
  const size_t encoded = cells * cell_bytes(codec);
  const size_t stride = round_up(encoded, 16);
  std::byte* messages = memory + 3 * bytes;
  const auto add = [&](const char* verb, gpu::CodecStep step, size_t moved) {
    step.limit = residual_limit(codec, kOperands);
    const bool keeps_error = has_residual && step.encoded != nullptr;
    const gpu::Segment segment{memory + skew, keeps_error ? memory + bytes + 16 + skew : nullptr, 0,
                               cells * kCellElements};
    subjects.push_back({verb + label, moved + (keeps_error ? 2 * plain : 0),
                        [=] { gpu::run_codec(step, {&segment, 1}, nullptr); },
                        [=] {
                          const gpu::Segment source{memory, nullptr, 0, segment.count};
                          for (int i = 0; i < kOperands - 1; ++i) {
                            gpu::run_codec({codec, dtype, {1, 0}, cells, messages + i * stride},
                                           {&source, 1}, nullptr);
                          }
                        }});
  };
  std::byte* outgoing = messages + (kOperands - 1) * stride;
  add("encode ", {codec, dtype, {1, 0}, cells, outgoing}, plain + encoded);
  add("average 8 of ", {codec, dtype, {kOperands, 3, messages, stride}, cells, outgoing, true, 8},
      2 * plain + kOperands * encoded);
  add("decode ", {codec, dtype, {1, gpu::Operands::kNoLocal, messages}, cells, nullptr, true},
      plain + encoded);
}

void measure(size_t bytes) {
  gpu::preload();
  const DeviceBytes inputs(kOperands * bytes);
  const DeviceBytes output(bytes);
  std::byte* from = inputs.data();
  std::byte* to = output.data();
  using enum gpu::Direction;
  std::vector<Subject> subjects = {
      {"cudaMemcpy", 2 * bytes, [=] { copy_within(to, from, bytes); }},
      fusing("fuse", from, to, bytes, 0, {}),
      fusing("fuse, unaligned", from, to, bytes, 2, {}),
      fusing("fuse and scale, bfloat16", from, to, bytes, 0, {DType::kBFloat16, 0.25, 1}),
      fusing("unfuse and divide, bfloat16", from, to, bytes, 0, {DType::kBFloat16, 1, 0.75}),
      striding("fuse rows with gaps", kFuse, DType::kFloat32, from, to, bytes, false),
      striding("fuse transposed, float32", kFuse, DType::kFloat32, from, to, bytes, true),
      striding("unfuse transposed, float32", kUnfuse, DType::kFloat32, from, to, bytes, true),
      striding("fuse transposed, bfloat16", kFuse, DType::kBFloat16, from, to, bytes, true),
      summing(DType::kFloat32, 2, from, to, bytes),
      summing(DType::kBFloat16, 2, from, to, bytes),
      summing(DType::kBFloat16, kOperands, from, to, bytes)};
  using enum Compression;
  add_codec("fp16", kFp16, DType::kFloat32, false, 0, from, bytes, subjects);
  add_codec("int8", kInt8, DType::kFloat32, false, 0, from, bytes, subjects);
  add_codec("int8, feedback", kInt8, DType::kFloat32, true, 0, from, bytes, subjects);
  add_codec("int8, feedback, unaligned", kInt8, DType::kFloat32, true, 4, from, bytes, subjects);
  add_codec("int8, feedback, bfloat16", kInt8, DType::kBFloat16, true, 0, from, bytes, subjects);
  add_codec("int4, feedback", kInt4, DType::kFloat32, true, 0, from, bytes, subjects);
  add_codec("int4, feedback, bfloat16", kInt4, DType::kBFloat16, true, 0, from, bytes, subjects);
  for (const Subject& subject : subjects) {
    fill(from, kOperands * bytes);
    std::printf("%s\"%s\": %.0f", &subject == subjects.data() ? "{" : ", ", subject.name.c_str(),
                bytes_per_second(subject));
  }
  std::puts("}");
}

}  // namespace
}  // namespace bucketline::testing

int main(int argc, char** argv) {
  const size_t bytes = argc > 1 ? std::stoull(argv[1]) : size_t{256} << 20U;
  bucketline::testing::measure(bucketline::round_up(std::max<size_t>(bytes, 1), 4096));
}
