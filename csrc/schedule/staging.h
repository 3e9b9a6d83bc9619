// A call on a GPU's memory whose messages between hosts travel over the host's own channels.
#pragma once

#include <memory>
#include <optional>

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

// This rank's steps for the request, or only those of one `stage`. A host's sum must outlast a
// stage, so it overwrites the input, which then has to be a copy.
Schedule schedule_for(const Request& request, const Form& form, const Topology& topology,
                      std::optional<Stage> stage = {});

}  // namespace bucketline
