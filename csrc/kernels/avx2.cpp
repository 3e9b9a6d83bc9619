#ifdef __x86_64__
#define BUCKETLINE_VECTOR_BYTES 32
#include "kernels/build.h"

namespace bucketline {

extern const Kernels kAvx2Kernels = build_kernels("avx2");

}  // namespace bucketline
#endif
