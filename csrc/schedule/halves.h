// An all-reduce in two calls. The first leaves each share's result on the rank that finished its
// sum, and the second hands those out. Together they send and add just what the whole would.
#pragma once

#include <utility>
#include <vector>

#include "call/call.h"
#include "schedule/catalogue.h"

namespace bucketline {

// The form on which either half runs. NCCL's own halves leave the shares where `direct` does.
const Form& halving_form(const Request& request, const Shape& shape);

Schedule half_of(Schedule all_reduce, Half half, int world_size);

// Where this rank holds results after the first half, as ranges of the call's elements.
std::vector<std::pair<size_t, size_t>> own_elements(const Call& call, const Topology& topology);

}  // namespace bucketline
