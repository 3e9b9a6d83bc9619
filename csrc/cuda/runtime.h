#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

// Owners of what the CUDA runtime hands out. Each belongs to the device that was current when it
// was made.
namespace bucketline::cuda {

// Makes `device` the calling thread's device, and leaves it so.
void use_device(int device);

inline cudaStream_t as_stream(void* handle) {
  return static_cast<cudaStream_t>(handle);
}

struct Release {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  void operator()(std::byte* memory) const { cudaFree(memory); }
};

struct ReturnToPool {
  void operator()(std::byte* memory) const { cudaFreeAsync(memory, stream); }

  cudaStream_t stream = nullptr;
};

using PooledMemory = std::unique_ptr<std::byte, ReturnToPool>;
using Stream = std::unique_ptr<CUstream_st, Release>;
using DeviceMemory = std::unique_ptr<std::byte, Release>;

// Of the highest priority, and not ordered with the default stream.
Stream make_urgent_stream();
bool is_idle(cudaStream_t stream);

// Allocating and freeing may wait for the whole device, so they belong to set-up and close.
DeviceMemory allocate(size_t bytes);
size_t free_memory();
// Mapped memory, like that of torch's expandable segments. It is for work on `stream` alone.
PooledMemory allocate_from_pool(size_t bytes, cudaStream_t stream);

// Memory is pinned in whole pages, and this is the largest in common use.
inline constexpr size_t kPageBytes = size_t{64} << 10U;

// Keeps host memory in reach of copy engines, kernels and streams. It too belongs to set-up.
class PinnedMemory {
 public:
  PinnedMemory(std::byte* memory, size_t bytes);

  std::byte* on_device() const { return on_device_; }

 private:
  struct Unpin {
    void operator()(std::byte* memory) const { cudaHostUnregister(memory); }
  };

  std::unique_ptr<std::byte, Unpin> pinned_;
  std::byte* on_device_ = nullptr;
};

// Between any two kinds of memory. CUDA uses a copy engine, except within one GPU's memory.
void copy_async(void* to, const void* from, size_t bytes, cudaStream_t stream);

// A point in a stream's work. Recording again moves the point, but not for earlier waits.
class Event {
 public:
  Event();

  void record(cudaStream_t stream);
  // Later work on `stream` waits for this point. The host does not.
  void hold(cudaStream_t stream) const;
  bool is_reached() const;

 private:
  std::unique_ptr<CUevent_st, Release> event_;
};

}  // namespace bucketline::cuda
