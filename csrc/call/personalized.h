// Gather, scatter and all-to-all, in which each share goes from one rank to one other.
#pragma once

#include "call/call.h"

namespace bucketline {

// Fills in the call's input_sizes and output_sizes, or checks those that it has. Throws ValueError.
void settle_sizes(Call& call, int rank, int world_size);

}  // namespace bucketline
