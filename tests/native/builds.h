#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace bucketline::testing {

// Every build of the kernels that this processor can run, and the AVX-512 build's source at its
// vector width in instructions that every processor has.
std::vector<const Kernels*> builds();

}  // namespace bucketline::testing
