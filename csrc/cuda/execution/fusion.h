#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "call/call.h"
#include "call/shares.h"
#include "cuda/kernels/kernels.h"

namespace bucketline::cuda {

// The same stretch of every share. A call that exceeds the fusion buffer runs window by window. All
// ranks cut it alike, even those whose tensors need no copy.
struct Window {
  Shares shares;
  int chunks = 1;
  size_t offset = 0;
  size_t width = 0;

  size_t start(int chunk) const { return shares.start(chunk, offset); }
  // Of the piece that begins `skipped` into the window and is no longer than `most`.
  size_t length(int chunk, size_t skipped, size_t most) const {
    return shares.length(chunk, offset + skipped, std::min(most, width - skipped));
  }
  size_t length(int chunk) const { return length(chunk, 0, width); }
};

// Windows of about equal width, which is at most `widest`. They start at multiples of `alignment`.
std::vector<Window> cut_into_windows(const Shares& shares, int chunks, size_t widest,
                                     size_t alignment);

// Holds tensors that do not lie together while NCCL works on them, in the order of one stream.
struct FusionBuffer {
  std::byte* memory = nullptr;
  size_t bytes = 0;
  cudaStream_t stream = nullptr;
};

// Part of a tensor, and where it lies in the fused vector. That may be where it lies anyway.
struct Part {
  const Span* tensor;
  size_t offset;
  size_t bytes;
  std::byte* fused;
};

// One launch takes the parts of contiguous tensors, and one more each of the others.
void move_parts(kernels::Direction direction, std::span<const Part> parts,
                const kernels::Scaling& scaling, cudaStream_t stream);

// One window of a call's input and output, with each share's stretch in one piece: in the tensor
// itself where it lies together there, else in the fusion buffer. Ranks may differ in that, so it
// must never change a message.
class FusedCall {
 public:
  struct Options {
    bool back_to_back = false;  // the stretches of all shares must follow each other, for NCCL
    double factor = 1;          // for the input
  };

  static std::vector<Window> windows(const Call& call, int chunks, const FusionBuffer& fusion);

  // Copies the input into the fusion buffer.
  FusedCall(const Call& call, int rank, const Window& window, const FusionBuffer& fusion,
            Options options);

  std::byte* input(int chunk = 0) const { return input_.address(chunk); }
  std::byte* output(int chunk = 0) const { return output_.address(chunk); }

  void unfuse(double divisor = 1) const;

 private:
  struct Side {
    const SpanList* tensors = nullptr;
    int chunks = 1;  // 1 on the side that holds a single share
    std::byte* memory = nullptr;
    size_t stride = 0;
    bool is_fused = false;

    std::byte* address(int chunk) const { return memory + (chunks == 1 ? 0 : chunk * stride); }
  };

  Side place(const SpanList& tensors, bool may_borrow, std::byte* room) const;
  void move(kernels::Direction direction, const Side& side, const kernels::Scaling& scaling) const;

  const Call& call_;
  int rank_;
  Window window_;
  cudaStream_t stream_;
  bool back_to_back_;
  Side input_;
  Side output_;
};

}  // namespace bucketline::cuda
