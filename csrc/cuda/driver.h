#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

// What only the driver's interface offers. Its functions are looked up through the runtime, so that
// the module still imports without a driver.
namespace bucketline::cuda {

// In the form that the function had in CUDA 12.0. Throws if the driver lacks it.
void* find_in_driver(const char* name);

template <typename Function>
Function look_up(const char* name) {
  return reinterpret_cast<Function>(find_in_driver(name));
}

void require_success(CUresult result, const char* action);

// Tells GPUs apart as NCCL does, however each process numbers them. MIG slices differ in it.
std::string uuid_of(int device);

// Makes a device current for a while. It puts back the thread's context rather than its device,
// since selecting a device that the process never used would take memory there.
class DeviceSwitch {
 public:
  class Scope {
   public:
    explicit Scope(const DeviceSwitch& owner);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { owner_.set_context_(before_); }

   private:
    const DeviceSwitch& owner_;
    CUcontext before_ = nullptr;
  };

  explicit DeviceSwitch(int device) : device_(device) {}

 private:
  int device_;
  PFN_cuCtxGetCurrent_v4000 get_context_ = look_up<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_context_ = look_up<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
};

}  // namespace bucketline::cuda
