// Prints, as JSON, each kernel's rate of bytes read and written beside that of a plain copy within
// the device. The argument is the size of a vector in bytes; it should dwarf the L2 cache.
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "check.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime.h"
#include "cuda/status.h"
#include "schedule/shares.h"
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
};

using TimedEvent = std::unique_ptr<CUevent_st, cuda::Release>;

TimedEvent mark() {
  cudaEvent_t event = nullptr;
  require_success(cudaEventCreateWithFlags(&event, cudaEventDefault), "create an event");
  require_success(cudaEventRecord(event, nullptr), "record an event");
  return TimedEvent(event);
}

double bytes_per_second(const Subject& subject) {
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
Subject packing(const std::string& name, std::byte* from, std::byte* to, size_t bytes,
                size_t shortfall, gpu::Scaling scaling) {
  const size_t each = bytes / kTensors - shortfall;
  std::vector<gpu::Piece> pieces(kTensors);
  for (size_t i = 0; i < kTensors; ++i)
    pieces[i] = {from + i * (each + shortfall), to + i * each, each};
  return {name, 2 * each * kTensors, [=] { gpu::copy(pieces, scaling, nullptr); }};
}

Subject summing(DType dtype, int count, std::byte* from, std::byte* to, size_t bytes) {
  const gpu::Reduction job{dtype, ReduceOp::kSum, {count, 0, from + bytes, bytes}, from, to, bytes,
                           {}};
  return {text("sum of ", count, ", ", name(dtype)), (count + 1) * bytes,
          [=] { gpu::reduce(job, nullptr); }};
}

void add_codec(Compression codec, std::byte* from, std::byte* to, size_t bytes,
               std::vector<Subject>& subjects) {
  const size_t cells = bytes / sizeof(float) / kCellElements;
  const auto add = [&](const char* verb, const gpu::CodecStep& step, std::byte* tensor) {
    const gpu::Segment segment{tensor, nullptr, 0, cells * kCellElements};
    subjects.push_back({text(verb, name(codec)), bytes + cells * cell_bytes(codec),
                        [=] { gpu::run_codec(step, {&segment, 1}, nullptr); }});
  };
  add("encode ", {codec, DType::kFloat32, {1, 0}, cells, to}, from);
  add("decode ", {codec, DType::kFloat32, {1, gpu::Operands::kNoLocal, to}, cells, nullptr, true},
      from + bytes);
}

void measure(size_t bytes) {
  gpu::preload();
  const DeviceBytes inputs(kOperands * bytes);
  const DeviceBytes output(bytes);
  std::byte* from = inputs.data();
  std::byte* to = output.data();
  fill(from, kOperands * bytes);
  std::vector<Subject> subjects = {
      {"cudaMemcpy", 2 * bytes, [=] { copy_within(to, from, bytes); }},
      packing("pack", from, to, bytes, 0, {}),
      packing("pack, unaligned", from, to, bytes, 2, {}),
      packing("pack and scale, bfloat16", from, to, bytes, 0, {DType::kBFloat16, 0.25, 1}),
      packing("unpack and divide, bfloat16", from, to, bytes, 0, {DType::kBFloat16, 1, 0.75}),
      summing(DType::kFloat32, 2, from, to, bytes),
      summing(DType::kBFloat16, 2, from, to, bytes),
      summing(DType::kBFloat16, kOperands, from, to, bytes)};
  add_codec(Compression::kFp16, from, to, bytes, subjects);
  add_codec(Compression::kInt8, from, to, bytes, subjects);
  for (const Subject& subject : subjects) {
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
