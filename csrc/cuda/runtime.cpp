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

DeviceMemory allocate(size_t bytes) {
  void* memory = nullptr;
  require_success(cudaMalloc(&memory, bytes),
                  text("allocate ", bytes, " bytes of device memory").c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

void replace_in_order(DeviceMemory& memory, size_t bytes, cudaStream_t stream) {
  if (memory) require_success(cudaFreeAsync(memory.release(), stream), "free a fusion buffer");
  void* fresh = nullptr;
  require_success(cudaMallocAsync(&fresh, bytes, stream),
                  text("allocate a fusion buffer of ", bytes, " bytes").c_str());
  memory.reset(static_cast<std::byte*>(fresh));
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
