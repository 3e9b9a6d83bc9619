#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "call/operation.h"
#include "call/supervisor.h"
#include "cuda/runtime.h"

namespace bucketline::cuda {

// The calls of one lane that the device has yet to finish, numbered from 0. The supervisor hears of
// each as it becomes the oldest and as it ends. One thread at a time opens and seals calls; any may
// use the rest.
class Backlog {
 public:
  Backlog(Supervisor& supervisor, int lane);

  // A call counts from before its first launch, since NCCL's handshake already waits for peers.
  void open(std::shared_ptr<Operation> operation);
  // The open call ends with the work that is now on `stream`.
  void seal(cudaStream_t stream);

  // Later work on `stream` waits for a sealed call.
  void hold(uint64_t number, cudaStream_t stream);

  // Asks the device how far it is, and ends the operations that it has finished.
  void update();
  // It takes no lock, which a thread that is stuck in CUDA may hold.
  bool is_empty() const { return finished_ == opened_; }
  // Fails those that are left, once the device is done with them.
  void abandon();

 private:
  struct Entry {
    std::shared_ptr<Operation> operation;
    Event end;
  };

  Entry& entry(uint64_t number) { return ring_[number % ring_.size()]; }
  void retire_oldest(Operation::State state);
  void grow();

  Supervisor& supervisor_;
  int lane_;
  mutable std::mutex mutex_;
  std::vector<Entry> ring_;
  std::atomic<uint64_t> finished_ = 0;
  uint64_t sealed_ = 0;
  std::atomic<uint64_t> opened_ = 0;
};

}  // namespace bucketline::cuda
