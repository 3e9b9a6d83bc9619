#pragma once

#include <memory>

#include "base/clock.h"
#include "call/operation.h"

namespace bucketline {

// Runs collectives on one device's memory. Every method is thread-safe.
class Path {
 public:
  virtual ~Path() = default;

  // A promise that all ranks cut their all-reduces into the same tensors from here on. A GPU then
  // has NCCL reduce those where they lie, unless they have fewer than `fuses_below` bytes on
  // average.
  virtual void reduce_in_place(size_t /*fuses_below*/) {}

  // Bad arguments throw before anything is sent. The path keeps a share in the operation for as
  // long as it may use its memory, which on a GPU can be so even if this throws.
  virtual void submit(std::shared_ptr<Operation> operation, const WaitCheck& check) = 0;

  // On the host the caller waits. On a GPU later work on `stream` does, and the caller goes on.
  virtual void wait(const Operation& operation, StreamHandle stream, const WaitCheck& check) = 0;
  virtual bool is_completed(const Operation& operation) = 0;
  virtual bool is_busy() const = 0;

  // Blocks until a device that lags behind the host has finished every call, and throws if one of
  // them may have been spoilt.
  virtual void catch_up(const WaitCheck& /*check*/) {}

  // Waits for what is pending, unless the communicator has failed or this is an `abort`.
  virtual void close(bool abort, const WaitCheck& check) = 0;
  // After close(): gives a few seconds to whatever needs other ranks in order to be freed.
  virtual void await_release() {}
};

}  // namespace bucketline
