#include "cuda/runtime.h"

#include "cuda/status.h"

namespace bucketline::cuda {

void use_device(int device) {
  require_success(cudaSetDevice(device), "select the tensors' device");
}

Stream make_urgent_stream() {
  int lowest = 0;
  int highest = 0;
  require_success(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "list stream priorities");
  cudaStream_t stream = nullptr;
  require_success(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
                  "create a stream");
  return Stream(stream);
}

bool is_idle(cudaStream_t stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) return false;
  require_success(status, "finish a stream's work");
  return true;
}

DeviceMemory allocate(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    throw Error(text("the GPU has no room for Bucketline's ", bytes >> 20U,
                     " MiB; set Bucketline up before the GPU's memory fills, or free some"));
  }
  require_success(status, "allocate device memory");
  return DeviceMemory(static_cast<std::byte*>(memory));
}

size_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  require_success(cudaMemGetInfo(&free, &total), "measure the free memory");
  return free;
}

PinnedMemory::PinnedMemory(std::byte* memory, size_t bytes) {
  const size_t mebibytes = ((bytes - 1) >> 20U) + 1;
  require_success(cudaHostRegister(memory, bytes, cudaHostRegisterMapped),
                  text("pin the ", mebibytes, " MiB of host memory that a lane needs").c_str());
  pinned_.reset(memory);
  void* address = nullptr;
  require_success(cudaHostGetDevicePointer(&address, memory, 0), "map pinned memory");
  on_device_ = static_cast<std::byte*>(address);
}

void copy_async(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  require_success(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "start a copy");
}

PooledMemory allocate_from_pool(size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  require_success(cudaMallocAsync(&memory, bytes, stream), "allocate from the device's pool");
  return {static_cast<std::byte*>(memory), {stream}};
}

Event::Event() {
  cudaEvent_t event = nullptr;
  require_success(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  event_.reset(event);
}

void Event::record(cudaStream_t stream) {
  require_success(cudaEventRecord(event_.get(), stream), "record an event");
}

void Event::hold(cudaStream_t stream) const {
  require_success(cudaStreamWaitEvent(stream, event_.get(), 0), "make a stream wait");
}

bool Event::is_reached() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status == cudaErrorNotReady) return false;
  require_success(status, "finish a collective");
  return true;
}

}  // namespace bucketline::cuda
