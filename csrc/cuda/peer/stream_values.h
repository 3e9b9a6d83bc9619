#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/driver.h"

namespace bucketline::cuda::peer {

// Has streams write and wait on counters.
//
// Counters have 32 bits, the width that every device supports, and are compared cyclically.
class StreamValues {
 public:
  // For the current device. Throws if the driver lacks the functions.
  StreamValues();

  // Whoever sees the value also sees what the stream's earlier work wrote.
  void write(cudaStream_t stream, uint32_t* counter, uint32_t value) const;
  // Later work on `stream` waits until the counter has reached the value. It has no timeout.
  void wait(cudaStream_t stream, const uint32_t* counter, uint32_t value) const;
  // The same, for work that reads what another GPU has written into this one.
  void wait_for_data(cudaStream_t stream, const uint32_t* counter, uint32_t value) const;

 private:
  PFN_cuStreamWriteValue32_v11070 write_;
  PFN_cuStreamWaitValue32_v11070 wait_;
  unsigned flags_for_data_ = CU_STREAM_WAIT_VALUE_GEQ;
};

}  // namespace bucketline::cuda::peer
