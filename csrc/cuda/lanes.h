#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/lane.h"

namespace bucketline::cuda {

// A communicator's lanes, from their first use to their end. Every method is thread-safe.
class Lanes {
 public:
  Lanes(int device, int count) : device_(device), lanes_(count) {}

  // Null before its first use, and after release().
  std::shared_ptr<Lane> find(int index) const;
  std::vector<std::shared_ptr<Lane>> in_use() const;
  // Throws once the lanes were aborted.
  void add(int index, std::shared_ptr<Lane> lane);

  // Makes NCCL's kernels quit on every lane, and returns at once.
  void abort();

  // Ends the lanes and frees what they hold. NCCL may need other ranks for that, and freeing waits
  // for the whole device, so it goes on in the background if it takes longer than `patience`.
  // Returns whether it is done. `timeout` bounds the wait for sends to be delivered.
  bool release(double patience, double timeout);

 private:
  int device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  bool aborted_ = false;
  std::vector<std::future<void>> aborts_;
};

}  // namespace bucketline::cuda
