// The CUDA runtime's functions, under their own names and as the real header declares them. Where
// CUDA may wait for the device, these always do.
#include <cuda_runtime_api.h>

#include "base/clock.h"
#include "machine.h"

using bucketline::stand_in::kInjected;
using bucketline::stand_in::Machine;
using bucketline::stand_in::machine;
using bucketline::stand_in::Progress;

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
struct CUevent_st {
  // When the latest record was reached; 0 until then. A wait keeps the one that it saw.
  std::shared_ptr<double> reached_at = std::make_shared<double>(bucketline::now());
  int device = Machine::current_index();
};
// NOLINTEND(readability-identifier-naming)

namespace {

constexpr int kHighestPriority = -5;

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case kInjected:
      return "injected CUDA error";
    case cudaErrorPeerAccessUnsupported:
      return "peer access is not supported between these two devices";
    case cudaErrorInvalidValue:
      return "invalid argument";
    default:
      return "the stand-in gave up waiting";
  }
}

cudaError_t cudaGetDevice(int* device) {
  *device = Machine::current_index();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const auto lock = machine().enter();
  if (attribute != cudaDevAttrCanFlushRemoteWrites) return cudaErrorInvalidValue;
  *value = machine().device(device).hardware.can_flush ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  auto lock = machine().enter();
  return machine().await_device(lock, "cudaDeviceSynchronize") ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaSetDevice(int device) {
  const auto lock = machine().enter(device);
  Machine::current_index() = device;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode own = cudaStreamCaptureModeGlobal;
  std::swap(own, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  const auto lock = machine().enter();
  *status =
      machine().current().capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = kHighestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  const auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (flags != cudaStreamNonBlocking) machine().fault("a stream is tied to the default stream");
  auto& tally = machine().current().tally;
  *stream = machine().create_stream();
  (*stream)->ordinal = tally.streams++;
  tally.urgent_streams += priority == kHighestPriority ? 1 : 0;
  ++machine().live_objects;
  return cudaSuccess;
}

// Those of torch, which like its own are never destroyed.
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  const auto lock = machine().enter();
  *stream = machine().create_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = machine().enter();
  machine().destroy_stream(stream);
  --machine().live_objects;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = machine().enter();
  ++machine().current().tally.blocking_calls;
  const auto is_empty = [own = machine().resolve(stream)] { return own->queue.empty(); };
  return machine().await(lock, "cudaStreamSynchronize", is_empty) ? cudaSuccess : cudaErrorUnknown;
}

// A host that polls a stream is waiting for it, so even a held device runs.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = machine().enter();
  ++machine().current().tally.blocking_calls;
  machine().run_until_blocked();
  return machine().resolve(stream)->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  auto& device = machine().current();
  if (device.tally.event_waits++ == device.dropped_wait) return cudaSuccess;
  machine().enqueue(stream, "a wait for an event", [reached_at = event->reached_at] {
    return *reached_at > 0 ? Progress::kDone : Progress::kBlocked;
  });
  const cudaStream_t own = machine().resolve(stream);
  if (!machine().host_follows_streams || own->ordinal >= 0) return cudaSuccess;
  const auto is_empty = [&] { return own->queue.empty(); };
  return machine().await(lock, "a wait of torch's", is_empty) ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const auto lock = machine().enter();
  *event = new CUevent_st;
  ++machine().live_objects;
  ++machine().current().tally.allocations;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = machine().enter();
  delete event;
  --machine().live_objects;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  if (!machine().await_room(lock, stream)) return cudaErrorUnknown;
  if (machine().resolve(stream)->device != event->device) {
    machine().fault("an event was recorded on another device's stream");
  }
  const bool is_now = machine().host_follows_streams && machine().resolve(stream)->ordinal < 0;
  event->reached_at = std::make_shared<double>(is_now ? bucketline::now() : 0);
  if (is_now) return cudaSuccess;
  machine().enqueue_action(stream, "a record",
                           [at = event->reached_at] { *at = bucketline::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = machine().enter();
  if (!machine().policy.held && *event->reached_at == 0) machine().run_until_blocked();
  return *event->reached_at > 0 ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = machine().enter();
  const auto is_reached = [at = event->reached_at] { return *at > 0; };
  if (is_reached()) return cudaSuccess;
  ++machine().current().tally.blocking_calls;
  return machine().await(lock, "cudaEventSynchronize", is_reached) ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = machine().enter();
  if (*start->reached_at == 0 || *end->reached_at == 0) return cudaErrorNotReady;
  *milliseconds = static_cast<float>(1e3 * (*end->reached_at - *start->reached_at));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = machine().enter();
  if (machine().fails()) return kInjected;
  *free = machine().current().free_bytes;
  *total = SIZE_MAX;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  const auto lock = machine().enter();
  *version = machine().driver_version;
  return cudaSuccess;
}
