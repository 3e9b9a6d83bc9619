#pragma once

#include <map>
#include <optional>
#include <span>
#include <tuple>

#include "call/call.h"
#include "cuda/execution/fusion.h"
#include "cuda/execution/pipeline.h"
#include "cuda/nccl/connection.h"
#include "cuda/runtime.h"
#include "cuda/settings.h"

namespace bucketline::cuda {

// Whether the GPU's kernels and schedules can run the call. The host runs any other.
constexpr bool has_kernels(const Call& call) {
  const Request& request = call.request;
  const bool reduces_bools = reduces(request.collective) && call.dtype == DType::kBool;
  return !is_personalized(request.collective) && !is_bitwise(request.op) && !reduces_bools;
}

// Turns calls into work on one lane's stream, and never waits for the device.
class Executor {
 public:
  Executor(const Settings& settings, Connection& connection, cudaStream_t stream,
           cudaStream_t kernel_stream);

  // `peers` may be null, and must be the same for all calls. All ranks must agree on `in_place`,
  // which lets NCCL reduce each tensor of an all-reduce where it lies.
  void enqueue(const Call& call, bool in_place, peer::Transport* peers, const WaitCheck& check);
  // The steps within this host, before or after those that the host runs. The call's tensors
  // follow each other in memory, and may be overwritten.
  void run_stage(Call call, const Form& form, Stage stage, peer::Transport* peers,
                 const WaitCheck& check);

  // It holds nothing between calls.
  std::span<std::byte> memory() const { return {memory_.get(), settings_.lane_bytes()}; }

 private:
  bool leaves_to_nccl(const Call& call) const;
  void run_in_place(const Call& call, const WaitCheck& check);
  void run_native(const Call& call, const WaitCheck& check);
  void run_exact(const Call& call, const Choice& choice, const WaitCheck& check,
                 std::optional<Stage> stage = {});
  void run_compressed(const Call& call, const Choice& choice, const WaitCheck& check);

  FusionBuffer fusion_buffer(size_t scratch_bytes) const;
  const Program& program_for(const Form& form, const Request& request, bool encoded,
                             std::optional<Stage> stage = {});
  Slots cut_slots(const Program& program, size_t share_bytes, size_t block_bytes,
                  size_t unit_bytes = 1) const;

  const Settings settings_;
  const Shape shape_;
  Connection& connection_;
  cudaStream_t stream_;
  DeviceMemory memory_;  // the scratch, and then the fusion buffer
  Pipeline pipeline_;
  std::map<std::tuple<const Form*, Collective, int, Half, bool, std::optional<Stage>>, Program>
      programs_;
};

}  // namespace bucketline::cuda
