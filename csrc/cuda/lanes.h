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

  // Ends NCCL's kernels and the streams' waits on every lane. It returns at once, and they end a
  // moment later.
  void abort();

  // Ends the lanes and frees what they hold, in the background. It waits up to `patience` for the
  // device to be done with them. `timeout` bounds the wait for sends to be delivered.
  void release(double patience, double timeout);
  // A communicator or an arena ends only together with the host's other ranks, however late they
  // are, and freeing waits for the whole device. Only the first call waits.
  void await_release(double patience);

 private:
  int device_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  bool aborted_ = false;
  std::vector<std::future<void>> aborts_;
  std::future<void> released_;
};

}  // namespace bucketline::cuda
