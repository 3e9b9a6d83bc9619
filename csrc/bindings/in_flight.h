#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "bindings/tensors.h"
#include "call/operation.h"

namespace bucketline::bindings {

// An asynchronous operation with its Python objects. A thread without the GIL may be its last
// owner, so InFlight takes those objects away before it releases the operation.
struct TensorOperation : Operation {
  int device = kHostDevice;
  pybind11::object tensors;              // with their storages
  pybind11::object output;               // on its way to a Work
  std::shared_ptr<TensorCopies> copies;  // if it has any, until they are written back
};

// The unfinished operations, whose tensors must stay alive. The GIL guards it.
class InFlight {
 public:
  explicit InFlight(size_t lanes) : queues_(2 * lanes) {}
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight();

  void add(std::shared_ptr<TensorOperation> operation);
  void release_finished();
  // The last one of each lane.
  std::vector<std::shared_ptr<TensorOperation>> newest_collectives() const;

 private:
  void release_oldest(std::deque<std::shared_ptr<TensorOperation>>& queue);

  // For each lane of the host and of the GPU, in the order in which operations end.
  std::vector<std::deque<std::shared_ptr<TensorOperation>>> queues_;
  std::deque<std::shared_ptr<TensorOperation>> transfers_;  // these end in any order
  size_t count_ = 0;
};

}  // namespace bucketline::bindings
