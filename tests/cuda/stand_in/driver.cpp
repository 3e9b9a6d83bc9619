// The driver's functions, as the real cuda.h declares them. As in the product, they
// are reached only by looking them up.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <bit>
#include <string_view>

#include "machine.h"
#include "memory.h"

using bucketline::stand_in::Machine;
using bucketline::stand_in::machine;
using bucketline::stand_in::Progress;

namespace {

// `if_dropped` is what makes up for it then.
template <typename Advance>
CUresult enqueue_on_counter(CUstream stream, CUdeviceptr address, const char* name, Advance advance,
                            const std::function<void()>& if_dropped = {}) {
  auto lock = machine().enter();
  if (machine().fails()) return CUDA_ERROR_LAUNCH_FAILED;
  auto* counter = std::bit_cast<uint32_t*>(address);
  if (address % sizeof *counter != 0 ||
      !bucketline::stand_in::is_pinned(counter, sizeof *counter)) {
    machine().fault("a counter is not in aligned, registered memory");
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (!machine().await_room(lock, stream)) return CUDA_ERROR_UNKNOWN;
  auto& device = machine().current();
  if (device.tally.value_operations++ == device.dropped_value_operation) {
    device.dropped_write = if_dropped;
    return CUDA_SUCCESS;
  }
  machine().enqueue(stream, name, [=, index = Machine::current_index()] {
    return advance(std::atomic_ref(*counter), machine().device(index));
  });
  machine().resolve(stream)->queue.back().is_hidden_wait = true;
  return CUDA_SUCCESS;
}

cudaError_t look_up(std::string_view name, void** function) {
  const auto lock = machine().enter();
  if (machine().fails()) return bucketline::stand_in::kInjected;
  *function = nullptr;
  if (name == "cuGetErrorString") *function = reinterpret_cast<void*>(&cuGetErrorString);
  if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(&cuCtxGetCurrent);
  if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(&cuCtxSetCurrent);
  if (name == "cuDeviceGet") *function = reinterpret_cast<void*>(&cuDeviceGet);
  if (name == "cuDeviceGetUuid") *function = reinterpret_cast<void*>(&cuDeviceGetUuid);
  if (!machine().current().hardware.has_stream_values) return cudaSuccess;
  if (name == "cuStreamWaitValue32") *function = reinterpret_cast<void*>(&cuStreamWaitValue32);
  if (name == "cuStreamWriteValue32") *function = reinterpret_cast<void*>(&cuStreamWriteValue32);
  return cudaSuccess;
}

}  // namespace

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_LAUNCH_FAILED ? "injected driver error" : "invalid argument";
  return CUDA_SUCCESS;
}

// A device stands for its context.
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = std::bit_cast<CUcontext>(intptr_t{Machine::current_index()});
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  Machine::current_index() = static_cast<int>(std::bit_cast<intptr_t>(context));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  const auto lock = machine().enter();
  const bool is_slice = machine().device(device).hardware.is_slice;
  *uuid = {{static_cast<char>(is_slice ? device : machine().gpu_of(device))}};
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  if (flags != CU_STREAM_WRITE_VALUE_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
  const auto store = [=] { std::atomic_ref(*std::bit_cast<uint32_t*>(address)).store(value); };
  const auto advance = [=](auto /*counter*/, auto& device) {
    if (!device.hardware.loses_counter_writes) store();
    return Progress::kDone;
  };
  return enqueue_on_counter(stream, address, "a counter's write", advance, store);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  const bool flushes = flags == (CU_STREAM_WAIT_VALUE_GEQ | CU_STREAM_WAIT_VALUE_FLUSH);
  if (!flushes && flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_INVALID_VALUE;
  if (const auto lock = machine().enter(); flushes && !machine().current().hardware.can_flush) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return enqueue_on_counter(stream, address, "a wait for a counter",
                            [=](auto counter, auto& device) {
                              if (static_cast<int32_t>(counter.load() - value) < 0)
                                return Progress::kBlocked;
                              if (flushes) device.flush_remote_writes();
                              return Progress::kDone;
                            });
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  // Before 11.7 these names stood for functions that drivers turn off by default.
  return version < 11070 ? cudaErrorInvalidValue : look_up(name, function);
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*status*/) {
  return look_up(name, function);
}
#endif
