#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/call.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime.h"

namespace bucketline::cuda {

// Holds tensors that do not lie together while NCCL works on them. It is used in the order of one
// stream, and keeps the size of the largest call so far.
class FusionBuffer {
 public:
  explicit FusionBuffer(cudaStream_t stream) : stream_(stream) {}

  // Growing loses the contents. It happens in stream order, and so waits for nothing.
  std::byte* reserve(size_t bytes);

  // The tensors lie back to back from `packed`. One launch takes those that are contiguous, and one
  // more each of the others.
  void move(kernels::Direction direction, std::span<const Span> tensors, std::byte* packed,
            const kernels::Scaling& scaling);

 private:
  cudaStream_t stream_;
  DeviceMemory memory_;
  size_t bytes_ = 0;
  std::vector<kernels::Piece> pieces_;
};

// A call's input and output, each in one piece: the tensor itself where it is alone and contiguous,
// else a copy in the fusion buffer. Ranks may differ in that, so it must never change a message.
class FusedCall {
 public:
  // Packs the input, multiplied by `factor`.
  FusedCall(const Call& call, int rank, FusionBuffer& fusion, double factor = 1);

  std::byte* input() const { return input_; }
  std::byte* output() const { return output_; }

  // Unpacks the output, divided by `divisor`, which may differ from 1 only if `factor` did.
  void unpack(double divisor = 1);

 private:
  const Call& call_;
  FusionBuffer& fusion_;
  std::byte* input_;
  std::byte* output_;
  bool unpacks_;
};

}  // namespace bucketline::cuda
