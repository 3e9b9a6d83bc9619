#pragma once

#include <span>

#include "base/clock.h"
#include "cuda/peer/transport.h"

namespace bucketline::cuda::peer {

// What a lane lends to the test of its transport.
struct Workspace {
  std::span<std::byte> memory;  // on the device
  cudaStream_t stream;
};

// Advertised peer access can lie: writes vanish behind an IOMMU, or arrive after their counter. So
// every pair of neighbours passes changing patterns through the same slots, many times over.
//
// A collective. It throws what went wrong on this rank, and may then leave waits on the stream.
void pass_patterns(Transport& transport, const Workspace& workspace, double seconds,
                   const WaitCheck& check);

// Returns once the stream is empty, which it brings about by ending the transport's waits.
void drain(Transport& transport, cudaStream_t stream, const WaitCheck& check);

}  // namespace bucketline::cuda::peer
