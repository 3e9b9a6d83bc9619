#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "call/call.h"
#include "call/pieces.h"
#include "call/signature.h"

namespace bucketline {

// A cudaStream_t, for code that is built without CUDA.
using StreamHandle = void*;

// A call on its way through the host's path or a GPU's.
struct Operation {
  enum class State : uint8_t { kPending, kDone, kFailed };

  // Once it is no longer pending, nothing touches it or its memory again.
  bool is_pending() const { return state.load(std::memory_order_acquire) == State::kPending; }

  Call call;
  Signature signature;
  std::atomic<State> state{State::kPending};

  // In the host's background: the engine's share in it, and its times.
  std::shared_ptr<Operation> hold;
  double started_at = 0;
  double finished_at = 0;
  int peer = kAnySource;  // of a transfer, once it is known
  // If set, the call's memory is a GPU's, and the host works on these instead.
  std::unique_ptr<Pieces> pieces;

  // On a GPU: the stream whose work it follows, the lane that runs it, and its number there.
  StreamHandle stream = nullptr;
  int serving_lane = 0;
  uint64_t number = 0;
};

}  // namespace bucketline
