#include "builds.h"

#define BUCKETLINE_VECTOR_BYTES 64
#include "kernels/build.h"

namespace bucketline::testing {

std::vector<const Kernels*> builds() {
  static const Kernels kWide = build_kernels("64-byte vectors");
  std::vector<const Kernels*> all(usable_kernels().begin(), usable_kernels().end());
  all.push_back(&kWide);
  return all;
}

}  // namespace bucketline::testing
