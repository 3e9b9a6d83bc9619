#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "bindings/tensors.h"
#include "call/operation.h"

namespace bucketline::bindings {

// An operation that outlives the call which began it. The keeper takes its tensors away before any
// other thread can be its last owner.
struct KeptOperation : Operation {
  int device = kHostDevice;
  pybind11::object tensors;          // with their storages
  pybind11::object output;           // on its way to a Work
  std::shared_ptr<LazyViews> views;  // if it has any, until the keeper has written them
};

// Keeps tensors alive while a path may use their memory. The GIL guards it.
class Keeper {
 public:
  explicit Keeper(size_t lanes) : queues_(2 * lanes) {}
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  void keep(std::shared_ptr<KeptOperation> operation);
  void let_go_of_finished();
  // The last that it keeps of each lane.
  std::vector<std::shared_ptr<KeptOperation>> newest_collectives() const;

 private:
  void let_go_of_oldest(std::deque<std::shared_ptr<KeptOperation>>& queue);

  // For each lane of the host and of the GPU, in the order in which operations end.
  std::vector<std::deque<std::shared_ptr<KeptOperation>>> queues_;
  std::deque<std::shared_ptr<KeptOperation>> transfers_;  // these end in any order
  size_t count_ = 0;
};

}  // namespace bucketline::bindings
