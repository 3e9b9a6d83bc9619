#include "cuda/peer/stream_values.h"

#include <type_traits>

#include "cuda/status.h"

namespace bucketline::cuda::peer {
namespace {

static_assert(std::is_same_v<PFN_cuStreamWriteValue32_v11070, decltype(&cuStreamWriteValue32)>);
static_assert(std::is_same_v<PFN_cuStreamWaitValue32_v11070, decltype(&cuStreamWaitValue32)>);

CUdeviceptr address_of(const uint32_t* counter) {
  return reinterpret_cast<CUdeviceptr>(counter);
}

}  // namespace

StreamValues::StreamValues()
    : write_(look_up<decltype(write_)>("cuStreamWriteValue32")),
      wait_(look_up<decltype(wait_)>("cuStreamWaitValue32")) {
  int device = 0;
  int can_flush = 0;
  require_success(cudaGetDevice(&device), "name the current device");
  require_success(cudaDeviceGetAttribute(&can_flush, cudaDevAttrCanFlushRemoteWrites, device),
                  "inspect the device");
  if (can_flush != 0) flags_for_data_ |= CU_STREAM_WAIT_VALUE_FLUSH;
}

void StreamValues::write(cudaStream_t stream, uint32_t* counter, uint32_t value) const {
  require_success(write_(stream, address_of(counter), value, CU_STREAM_WRITE_VALUE_DEFAULT),
                  "have a stream write a counter");
}

void StreamValues::wait(cudaStream_t stream, const uint32_t* counter, uint32_t value) const {
  require_success(wait_(stream, address_of(counter), value, CU_STREAM_WAIT_VALUE_GEQ),
                  "have a stream wait for a counter");
}

void StreamValues::wait_for_data(cudaStream_t stream, const uint32_t* counter,
                                 uint32_t value) const {
  require_success(wait_(stream, address_of(counter), value, flags_for_data_),
                  "have a stream wait for data");
}

}  // namespace bucketline::cuda::peer
