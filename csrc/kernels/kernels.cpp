#include "kernels/kernels.h"

#include <vector>

namespace bucketline {

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

std::span<const Kernels* const> usable_kernels() {
  // Never freed, since a background thread may still run while the process exits.
  static const auto* const usable = [] {
    auto* found = new std::vector<const Kernels*>;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found->push_back(&kAvx512Kernels);
    }
    // Every processor with AVX2 also has F16C.
    if (__builtin_cpu_supports("avx2")) found->push_back(&kAvx2Kernels);
#endif
    found->push_back(&kPortableKernels);
    return found;
  }();
  return *usable;
}

}  // namespace bucketline
