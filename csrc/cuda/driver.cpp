#include "cuda/driver.h"

#include <type_traits>

#include "cuda/exchange.h"
#include "cuda/runtime.h"
#include "cuda/status.h"

namespace bucketline::cuda {
namespace {

constexpr unsigned kInterfaceVersion = 12000;

static_assert(std::is_same_v<PFN_cuCtxGetCurrent_v4000, decltype(&cuCtxGetCurrent)>);
static_assert(std::is_same_v<PFN_cuCtxSetCurrent_v4000, decltype(&cuCtxSetCurrent)>);
static_assert(std::is_same_v<PFN_cuDeviceGet_v2000, decltype(&cuDeviceGet)>);
static_assert(std::is_same_v<PFN_cuDeviceGetUuid_v11040, decltype(&cuDeviceGetUuid)>);
static_assert(std::is_same_v<PFN_cuGetErrorString_v6000, decltype(&cuGetErrorString)>);

}  // namespace

void* find_in_driver(const char* name) {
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
  return function;
}

void require_success(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  look_up<PFN_cuGetErrorString_v6000>("cuGetErrorString")(result, &reason);
  throw Error(text("CUDA could not ", action, ": ", reason != nullptr ? reason : "unknown error"));
}

std::string uuid_of(int device) {
  CUdevice handle = 0;
  CUuuid uuid{};
  require_success(look_up<PFN_cuDeviceGet_v2000>("cuDeviceGet")(&handle, device),
                  "find the device");
  require_success(look_up<PFN_cuDeviceGetUuid_v11040>("cuDeviceGetUuid")(&uuid, handle),
                  "identify the device");
  return to_hex(uuid);
}

DeviceSwitch::Scope::Scope(const DeviceSwitch& owner) : owner_(owner) {
  require_success(owner.get_context_(&before_), "name the current context");
  use_device(owner.device_);
}

}  // namespace bucketline::cuda
