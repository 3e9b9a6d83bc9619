// The stand-in's state and scheduler. One lock guards all of it, and work runs on whichever thread
// waits for it.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "stand_in.h"

namespace bucketline::stand_in {

inline constexpr cudaError_t kInjected = cudaErrorLaunchFailure;

enum class Progress : uint8_t { kBlocked, kMoved, kDone };

struct Work {
  std::string name;
  std::function<Progress()> advance;
  uint64_t issued = 0;
  bool is_hidden_wait = false;  // one that CUDA's scheduler cannot see
};

}  // namespace bucketline::stand_in

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name
  int device = 0;
  int ordinal = -1;  // that of the default stream, and of torch's
  std::deque<bucketline::stand_in::Work> queue;
};

namespace bucketline::stand_in {

struct Device {
  bool take_memory(size_t bytes) {
    if (bytes > free_bytes) return false;
    free_bytes -= bytes;
    return true;
  }

  void flush_remote_writes() {
    for (const auto& write : std::exchange(delayed_writes, {})) write();
  }

  Hardware hardware;
  Tally tally;
  size_t free_bytes = SIZE_MAX;  // freeing gives nothing back
  std::optional<size_t> failing_call;
  std::optional<size_t> dropped_wait;
  std::optional<size_t> dropped_value_operation;
  std::function<void()> dropped_write;
  size_t peer_writes = 0;
  std::vector<std::function<void()>> delayed_writes;
  std::optional<bool> broken_and_reports;
  bool capturing = false;
  int groups_under_way = 0;
  std::set<const void*> loaded_kernels;
  int holders_of_the_context = 0;
  bool loads_in_next_launch = false;
  uint64_t nccl_launches = 0;  // of all communicators
  uint64_t nccl_launches_begun = 0;
  cudaStream_t stream_in_a_wait = nullptr;  // see Policy::waits_stall_the_device
};

class Machine {
 public:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock() { return Lock(mutex_); }
  // For a call to CUDA, which has to wait while another thread holds the device's context.
  Lock enter(int index = current_index());
  // As a kernel's first load does, until the device has drained.
  bool hold_context(Lock& lock);

  Device& device(int index) { return devices_[index]; }
  // The calling thread's.
  static int& current_index();
  Device& current() { return device(current_index()); }

  int gpu_of(int index) { return device(index).hardware.same_gpu_as.value_or(index); }

  // Counts a call, and tells whether it was picked to fail.
  bool fails();
  // Notes a broken rule, for finish() to throw.
  void fault(const std::string& message);

  cudaStream_t create_stream();
  void destroy_stream(cudaStream_t stream);
  cudaStream_t resolve(cudaStream_t stream);
  void enqueue(cudaStream_t stream, std::string name, std::function<Progress()> advance);
  void enqueue_action(cudaStream_t stream, std::string name, std::function<void()> action);

  void run_until_blocked();
  // These give up, with a fault, if no other thread ends the wait either.
  bool await(Lock& lock, const std::string& what, const std::function<bool()>& is_over);
  bool await_room(Lock& lock, cudaStream_t stream);
  bool await_device(Lock& lock, const std::string& what, int index = current_index());

  bool is_idle() const;
  std::string describe_pending() const;
  void reset(const Policy& fresh);
  void finish();

  Policy policy;
  std::mt19937_64 random{policy.seed};
  size_t live_objects = 0;
  bool host_follows_streams = false;
  double seconds_to_deadlock = 20;
  int nccl_version = 22809;
  int driver_version = CUDART_VERSION;

 private:
  bool step();
  std::vector<cudaStream_t> candidates();

  std::mutex mutex_;
  std::map<int, Device> devices_;
  std::vector<std::unique_ptr<CUstream_st>> streams_;
  std::map<std::pair<int, std::thread::id>, cudaStream_t> default_streams_;
  uint64_t issued_ = 0;
  std::string first_fault_;
};

Machine& machine();

}  // namespace bucketline::stand_in
