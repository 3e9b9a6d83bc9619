// A call on a GPU's memory whose messages between hosts travel over the host's own channels.
#pragma once

#include <memory>

#include "call/operation.h"
#include "schedule/model.h"

namespace bucketline {

// The host's part in such a call. Every method is thread-safe.
class Proxy {
 public:
  virtual ~Proxy() = default;

  // Both sides choose a call's form by it, and so choose the same.
  virtual const Link& link() const = 0;
  // Queues an operation that has its signature and its pieces. Throws after a failure.
  virtual void submit_pieces(std::shared_ptr<Operation> operation) = 0;
};

// The steps of one stage. A host's sum must outlast them, so it overwrites the input, which
// therefore has to be a copy.
Schedule stage_of(Schedule schedule, Stage stage);

}  // namespace bucketline
