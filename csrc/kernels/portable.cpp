// SSE2 on x86-64 and NEON on Arm.
#define BUCKETLINE_VECTOR_BYTES 16
#include "kernels/build.h"

namespace bucketline {

extern const Kernels kPortableKernels = build_kernels("portable");

}  // namespace bucketline
