#include "cuda/peer/stream_values.h"

#include <type_traits>

#include "cuda/status.h"

namespace bucketline::cuda::peer {
namespace {

// A name stands for the form that the function had in this version of CUDA.
constexpr unsigned kInterfaceVersion = 12000;

static_assert(std::is_same_v<PFN_cuStreamWriteValue32_v11070, decltype(&cuStreamWriteValue32)>);
static_assert(std::is_same_v<PFN_cuStreamWaitValue32_v11070, decltype(&cuStreamWaitValue32)>);
static_assert(std::is_same_v<PFN_cuGetErrorString_v6000, decltype(&cuGetErrorString)>);

template <typename Function>
Function look_up(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion,
                                                              cudaEnableDefault, nullptr);
#else
  static_assert(CUDART_VERSION >= kInterfaceVersion);
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  require_success(status, "look up a function of the driver");
  if (function == nullptr) throw Error(text("the driver has no ", name));
  return reinterpret_cast<Function>(function);
}

CUdeviceptr address_of(const uint32_t* counter) {
  return reinterpret_cast<CUdeviceptr>(counter);
}

}  // namespace

StreamValues::StreamValues()
    : write_(look_up<decltype(write_)>("cuStreamWriteValue32")),
      wait_(look_up<decltype(wait_)>("cuStreamWaitValue32")),
      describe_(look_up<decltype(describe_)>("cuGetErrorString")) {
  int device = 0;
  int can_flush = 0;
  require_success(cudaGetDevice(&device), "name the current device");
  require_success(cudaDeviceGetAttribute(&can_flush, cudaDevAttrCanFlushRemoteWrites, device),
                  "inspect the device");
  if (can_flush != 0) flags_for_data_ |= CU_STREAM_WAIT_VALUE_FLUSH;
}

void StreamValues::write(cudaStream_t stream, uint32_t* counter, uint32_t value) const {
  require_accepted(write_(stream, address_of(counter), value, CU_STREAM_WRITE_VALUE_DEFAULT),
                   "have a stream write a counter");
}

void StreamValues::wait(cudaStream_t stream, const uint32_t* counter, uint32_t value) const {
  require_accepted(wait_(stream, address_of(counter), value, CU_STREAM_WAIT_VALUE_GEQ),
                   "have a stream wait for a counter");
}

void StreamValues::wait_for_data(cudaStream_t stream, const uint32_t* counter,
                                 uint32_t value) const {
  require_accepted(wait_(stream, address_of(counter), value, flags_for_data_),
                   "have a stream wait for data");
}

void StreamValues::require_accepted(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  describe_(result, &reason);
  throw Error(text("CUDA could not ", action, ": ", reason != nullptr ? reason : "unknown error"));
}

}  // namespace bucketline::cuda::peer
