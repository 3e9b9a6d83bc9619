// What the Python tests can ask of the stand-in, through ctypes.
#include <cuda_runtime_api.h>
#include <dlpack.h>

#include <map>
#include <string_view>

#include "stand_in.h"

namespace stand_in = bucketline::stand_in;

namespace {

DLPackExchangeAPI torchs_api;
thread_local int own_device = 0;
thread_local cudaStream_t own_stream = cudaStreamPerThread;

// The hook's control messages, which are float64 or bytes, stay on the host.
int describe_as_on_gpu(void* tensor, DLTensor* described) {
  const int status = torchs_api.dltensor_from_py_object_no_sync(tensor, described);
  if (status == 0 && described->dtype.bits != 64 && described->dtype.code != kDLUInt)
    described->device = {kDLCUDA, own_device};
  return status;
}

int stream_of_this_thread(DLDeviceType /*type*/, int32_t /*device*/, void** stream) {
  *stream = own_stream;
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns a table like torch's, by which CPU tensors lie on the calling thread's GPU.
const void* stand_in_disguise_tensors(const DLPackExchangeAPI* real) {
  static DLPackExchangeAPI disguising;
  disguising = torchs_api = *real;
  disguising.dltensor_from_py_object_no_sync = describe_as_on_gpu;
  disguising.current_work_stream = stream_of_this_thread;
  return &disguising;
}

void stand_in_use_device(int device) {
  own_device = device;
  cudaSetDevice(device);
}

void stand_in_let_host_follow_streams(int follows) {
  stand_in::let_host_follow_streams(follows != 0);
}

cudaStream_t stand_in_current_stream() {
  return own_stream;
}

void stand_in_use_stream(cudaStream_t stream) {
  own_stream = stream;
}

// For the functions of the runtime that torch's streams and events call, which are hidden here.
const void* stand_in_function(const char* name) {
#define ENTRY(function)                                   \
  {                                                       \
    #function, reinterpret_cast<const void*>(&(function)) \
  }
  static const std::map<std::string_view, const void*> kFunctions = {
      ENTRY(cudaStreamCreate),         ENTRY(cudaStreamSynchronize), ENTRY(cudaStreamWaitEvent),
      ENTRY(cudaEventCreateWithFlags), ENTRY(cudaEventDestroy),      ENTRY(cudaEventRecord),
      ENTRY(cudaEventQuery),           ENTRY(cudaEventSynchronize),  ENTRY(cudaEventElapsedTime)};
#undef ENTRY
  return kFunctions.at(name);
}

void stand_in_limit_memory(int device, size_t free_bytes) {
  stand_in::limit_memory(device, free_bytes);
}

void stand_in_set_versions(int nccl, int driver) {
  stand_in::set_versions(nccl, driver);
}

void stand_in_hold_devices_and_let_aborts_free_peers() {
  stand_in::set_policy({.held = true, .abort_frees_peers = true});
}

void stand_in_let_devices_run() {
  stand_in::set_policy({});
}

int stand_in_communicators(int device) {
  return stand_in::tally(device).communicators;
}

// The device moves only while the host waits, and its first lane only if nothing else can.
void stand_in_hold_devices_and_starve_first_lane() {
  stand_in::set_policy({.starved = {{0, 0}}, .held = true});
}

void stand_in_hold_devices_and_skip_their_work() {
  stand_in::set_policy({.held = true, .last_blocks = 0});
}

int stand_in_blocking_calls(int device) {
  return static_cast<int>(stand_in::tally(device).blocking_calls);
}

int stand_in_kernel_launches(int device) {
  return static_cast<int>(stand_in::tally(device).launches);
}

int stand_in_nccl_launches(int device) {
  return static_cast<int>(stand_in::tally(device).nccl_launches);
}

int stand_in_native_collectives(int device) {
  return static_cast<int>(stand_in::tally(device).native_collectives);
}

int stand_in_allocated_bytes(int device) {
  return static_cast<int>(stand_in::tally(device).allocated_bytes);
}
}
#pragma GCC visibility pop
