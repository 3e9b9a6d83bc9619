#ifdef __x86_64__
#define BUCKETLINE_VECTOR_BYTES 64
#include "kernels/build.h"

namespace bucketline {

extern const Kernels kAvx512Kernels = build_kernels("avx512");

}  // namespace bucketline
#endif
